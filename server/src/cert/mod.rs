//! `telegpud cert`: an authority for a small lab, and certificates from it.

use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use telegpu_front::tls::Certificate;
use telegpu_graph::say;
use telegpu_runtime::settings::values;
use tokio_rustls::rustls::pki_types::DnsName;

use crate::config::{Readers, lock_folder, write_whole};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;
const AUTHORITY_NAME: &str = "telegpu lab authority";

#[derive(Args)]
pub struct Arguments {
    /// Every name and address by which users reach the server. A renewal keeps the names that the certificate has
    #[arg(value_name = "HOST", required_unless_present = "client", conflicts_with = "client", value_parser = host)]
    hosts: Vec<String>,
    /// Make a certificate for this client instead, for mutual TLS
    #[arg(long, value_name = "NAME", value_parser = values::user_name)]
    client: Option<String>,
    /// Where the files go. An authority that is there already is used again, so users' logins stay valid
    #[arg(long, value_name = "DIR", default_value = ".")]
    dir: PathBuf,
    /// How long the certificate is valid
    #[arg(long, value_name = "N", default_value = "1825", value_parser = clap::value_parser!(u32).range(1..=AUTHORITY_DAYS.into()))]
    days: u32,
}

fn host(text: &str) -> Result<String, String> {
    let text = text.trim_matches(['[', ']']);
    let is_valid = text.parse::<IpAddr>().is_ok() || DnsName::try_from(text.trim_start_matches("*.")).is_ok();
    is_valid
        .then(|| text.to_owned())
        .ok_or_else(|| "write a host's name or address, with no port, such as gpu.example.org".to_owned())
}

pub fn run(Arguments { mut hosts, client, dir, days }: Arguments) -> Result<()> {
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    let _lock = lock_folder(&dir)?;
    let (stem, purpose) = match &client {
        Some(name) => (format!("client-{name}"), ExtendedKeyUsagePurpose::ClientAuth),
        None => ("server".to_owned(), ExtendedKeyUsagePurpose::ServerAuth),
    };
    let authority_files = PemFiles::new(&dir, "ca");
    let files = PemFiles::new(&dir, &stem);

    // Nothing is written until all that would be replaced is known to be this command's own.
    let authority_key = existing_authority(&authority_files)?;
    for host in hosts_to_keep(&files, authority_key.as_ref())? {
        if !hosts.iter().any(|given| given.eq_ignore_ascii_case(&host)) {
            hosts.push(host);
        }
    }
    let authority_key = authority_key.map_or_else(|| create_authority(&authority_files), Ok)?;
    let authority = Issuer::new(authority_parameters()?, authority_key);

    let mut wanted = parameters(hosts.clone(), client.as_ref().or(hosts.first()).unwrap_or(&stem), days)?;
    wanted.extended_key_usages = vec![purpose];
    wanted.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    files.save(&wanted.signed_by(&key, &authority)?.pem(), &key)?;

    let certificate = files.certificate.display();
    let key = files.key.display();
    let ca = &authority_files.certificate;
    writeln!(std::io::stdout(), "{certificate}\n{key}\n{}", ca.display())?;
    match client {
        Some(_) => say(format_args!(
            "Serve with --tls-client-ca {}. The client adds --cert {certificate} --key {key} to its login.",
            ca.display()
        )),
        None => say(format_args!(
            "It is valid for {} and no other name.\nServe with --tls-cert {certificate} --tls-key {key}. Users trust {}; keep both keys secret.",
            hosts.join(", "),
            ca.display()
        )),
    }
    Ok(())
}

fn parameters(hosts: Vec<String>, name: &str, days: u32) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    // The certificate is valid from yesterday, since a client's clock may be behind.
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * days).into();
    Ok(parameters)
}

fn authority_parameters() -> Result<CertificateParams> {
    let mut parameters = parameters(Vec::new(), AUTHORITY_NAME, AUTHORITY_DAYS)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(parameters)
}

fn create_authority(files: &PemFiles) -> Result<KeyPair> {
    let key = KeyPair::generate()?;
    files.save(&authority_parameters()?.self_signed(&key)?.pem(), &key)?;
    Ok(key)
}

fn existing_authority(files: &PemFiles) -> Result<Option<KeyPair>> {
    if !is_present(&files.certificate) && !is_present(&files.key) {
        return Ok(None);
    }
    match (files.read_certificate(), files.read_key()?) {
        (Some(certificate), Some(key))
            if certificate.mentions(key.public_key_raw())
                && certificate.mentions(AUTHORITY_NAME.as_bytes()) =>
        {
            Ok(Some(key))
        }
        _ => Err(files.not_ours("restore them")),
    }
}

/// Returns the names in the certificate that is to be renewed. It fails if the files are not from this authority.
fn hosts_to_keep(files: &PemFiles, authority: Option<&KeyPair>) -> Result<Vec<String>> {
    if !is_present(&files.certificate) && !is_present(&files.key) {
        return Ok(Vec::new());
    }
    files.refuse_added_blocks()?;
    let key = files.read_key()?;
    let is_ours = |certificate: &Certificate| {
        let is_own_key =
            !is_present(&files.key) || key.is_some_and(|key| certificate.mentions(key.public_key_raw()));
        is_own_key && authority.is_some_and(|authority| certificate.is_signed_by(authority.public_key_raw()))
    };
    let hosts = files.read_certificate().filter(is_ours).and_then(|certificate| certificate.hosts().ok());
    hosts.ok_or_else(|| files.not_ours("nothing was changed. Move them away"))
}

/// Returns whether anything is at the path. A dangling link counts too.
fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Where a certificate and its key are kept.
struct PemFiles {
    certificate: PathBuf,
    key: PathBuf,
}

impl PemFiles {
    fn new(dir: &Path, stem: &str) -> Self {
        Self { certificate: dir.join(format!("{stem}.pem")), key: dir.join(format!("{stem}-key.pem")) }
    }

    fn read_certificate(&self) -> Option<Certificate> {
        Certificate::parse(&telegpu_front::tls::certificates(&self.certificate).ok()?[0]).ok()
    }

    /// Reads the key. Returns `None` if the file is missing, or holds no key of a kind that this command knows.
    fn read_key(&self) -> Result<Option<KeyPair>> {
        if !self.key.exists() {
            return Ok(None);
        }
        Ok(KeyPair::from_pem(&String::from_utf8_lossy(&telegpu_front::tls::read(&self.key)?)).ok())
    }

    /// A renewal would lose a chain or a key that somebody has appended.
    fn refuse_added_blocks(&self) -> Result<()> {
        for path in [&self.certificate, &self.key].into_iter().filter(|path| path.exists()) {
            let blocks =
                String::from_utf8_lossy(&telegpu_front::tls::read(path)?).matches("-----BEGIN ").count();
            ensure!(
                blocks <= 1,
                "{} has {blocks} PEM blocks, and this command writes one; nothing was changed. Move the others to a file of their own, or name another folder with --dir",
                path.display()
            );
        }
        Ok(())
    }

    fn save(&self, certificate: &str, key: &KeyPair) -> Result<()> {
        write_whole(&self.key, key.serialize_pem().as_bytes(), Readers::Few)?;
        write_whole(&self.certificate, certificate.as_bytes(), Readers::Anyone)
    }

    fn not_ours(&self, remedy: &str) -> anyhow::Error {
        anyhow!(
            "{} and {} must be a pair that this command made in this folder; {remedy}, or name another folder with --dir",
            self.certificate.display(),
            self.key.display()
        )
    }
}
