//! Reads the few fields of a certificate that checking and renewing it need.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::SystemTime;

use yasna::models::{ObjectIdentifier, TaggedDerValue};
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Error, ASN1ErrorKind, ASN1Result, BERReader, Tag};

use super::provider::provider;

// These numbers are from RFC 5280, sections 4.1 and 4.2.1.6.
const VALIDITY_POSITION: usize = 3;
const EXTENSIONS_FIELD: u64 = 3;
const SUBJECT_ALT_NAME: [u64; 4] = [2, 5, 29, 17];
const DNS_NAME: u64 = 2;
const IP_ADDRESS: u64 = 7;

pub struct Certificate {
    /// The part of the certificate that the signature covers, in DER.
    signed: Vec<u8>,
    signature: Vec<u8>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> ASN1Result<Self> {
        yasna::parse_der(der, |reader| {
            reader.read_sequence(|fields| {
                let signed = fields.next().read_der()?;
                let _algorithm = fields.next().read_der()?;
                let (signature, _) = fields.next().read_bitvec_bytes()?;
                Ok(Self { signed, signature })
            })
        })
    }

    pub fn is_signed_by(&self, public_key: &[u8]) -> bool {
        let mut algorithms = provider().signature_verification_algorithms.all.iter();
        algorithms
            .any(|algorithm| algorithm.verify_signature(public_key, &self.signed, &self.signature).is_ok())
    }

    pub fn mentions(&self, bytes: &[u8]) -> bool {
        self.signed.windows(bytes.len()).any(|window| window == bytes)
    }

    pub fn validity(&self) -> ASN1Result<RangeInclusive<SystemTime>> {
        // Only the version, the first field, has a tag of its own and may be missing.
        let fields = elements(&self.signed)?;
        let validity = fields.iter().filter(|field| field.tag() != Tag::context(0)).nth(VALIDITY_POSITION);
        let validity = validity.ok_or(ASN1Error::new(ASN1ErrorKind::Eof))?;
        let der = yasna::construct_der(|writer| writer.write_tagged_der(validity));
        yasna::parse_der(&der, |reader| {
            reader.read_sequence(|ends| Ok(time(ends.next())?..=time(ends.next())?))
        })
    }

    /// Returns the names and addresses for which the certificate is valid.
    pub fn hosts(&self) -> ASN1Result<Vec<String>> {
        let mut hosts = Vec::new();
        let fields = elements(&self.signed)?;
        for extensions in fields.iter().filter(|field| field.tag() == Tag::context(EXTENSIONS_FIELD)) {
            for (id, value) in parse_extensions(extensions.value())? {
                if *id.components() == SUBJECT_ALT_NAME {
                    hosts.extend(elements(&value)?.iter().filter_map(host));
                }
            }
        }
        Ok(hosts)
    }
}

fn elements(sequence: &[u8]) -> ASN1Result<Vec<TaggedDerValue>> {
    yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|element| element.read_tagged_der()))
}

fn time(reader: BERReader) -> ASN1Result<SystemTime> {
    Ok(match reader.lookahead_tag()? {
        TAG_UTCTIME => (*reader.read_utctime()?.datetime()).into(),
        _ => (*reader.read_generalized_time()?.datetime()).into(),
    })
}

fn parse_extensions(der: &[u8]) -> ASN1Result<Vec<(ObjectIdentifier, Vec<u8>)>> {
    yasna::parse_der(der, |reader| {
        reader.collect_sequence_of(|extension| {
            extension.read_sequence(|fields| {
                let id = fields.next().read_oid()?;
                let _is_critical = fields.read_optional(|field| field.read_bool())?;
                Ok((id, fields.next().read_bytes()?))
            })
        })
    })
}

fn host(name: &TaggedDerValue) -> Option<String> {
    match (name.tag().tag_number, name.value()) {
        (DNS_NAME, text) => String::from_utf8(text.to_vec()).ok(),
        (IP_ADDRESS, bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let v6 = <[u8; 16]>::try_from(bytes).map(IpAddr::from);
            v4.or(v6).ok().map(|address| address.to_string())
        }
        _ => None,
    }
}
