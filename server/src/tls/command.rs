//! `telegpud cert`: an authority for a small lab, and certificates from it.

use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use tokio_rustls::rustls::pki_types::DnsName;

use crate::config::{values, write_whole};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;

#[derive(Args)]
pub struct Arguments {
    /// Every name and address by which users reach the server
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

pub fn run(Arguments { hosts, client, dir, days }: Arguments) -> Result<()> {
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    let (authority, key) = (authority(&dir)?, KeyPair::generate()?);
    let (stem, purpose) = match &client {
        Some(name) => (format!("client-{name}"), ExtendedKeyUsagePurpose::ClientAuth),
        None => ("server".to_owned(), ExtendedKeyUsagePurpose::ServerAuth),
    };
    let mut wanted = parameters(hosts.clone(), client.as_ref().or(hosts.first()).unwrap_or(&stem), days)?;
    (wanted.extended_key_usages, wanted.use_authority_key_identifier_extension) = (vec![purpose], true);
    let [certificate_path, key_path] = save(&dir, &stem, &wanted.signed_by(&key, &authority)?.pem(), &key)?;
    let (certificate, key, ca) = (certificate_path.display(), key_path.display(), dir.join("ca.pem"));
    writeln!(std::io::stdout(), "{certificate}\n{key}\n{}", ca.display())?;
    match client {
        Some(_) => eprintln!(
            "Serve with --tls-client-ca {}. The client adds --cert {certificate} --key {key} to its login.",
            ca.display()
        ),
        None => eprintln!(
            "It is valid for {} and no other name.\nServe with --tls-cert {certificate} --tls-key {key}. Users trust {}; keep both keys secret.",
            hosts.join(", "),
            ca.display()
        ),
    }
    Ok(())
}

fn parameters(hosts: Vec<String>, name: &str, days: u32) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    // A laptop's clock may be behind.
    (parameters.not_before, parameters.not_after) =
        ((SystemTime::now() - DAY).into(), (SystemTime::now() + DAY * days).into());
    Ok(parameters)
}

fn authority(dir: &Path) -> Result<Issuer<'static, KeyPair>> {
    let mut parameters = parameters(Vec::new(), "telegpu lab authority", AUTHORITY_DAYS)?;
    (parameters.is_ca, parameters.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    let (certificate_path, key_path) = (dir.join("ca.pem"), dir.join("ca-key.pem"));
    if certificate_path.exists() || key_path.exists() {
        let elsewhere = || {
            format!(
                "{} and {} must be a pair that this command made; restore them, or name another folder with --dir",
                certificate_path.display(),
                key_path.display()
            )
        };
        let key = std::fs::read_to_string(&key_path)
            .ok()
            .and_then(|pem| KeyPair::from_pem(&pem).ok())
            .with_context(elsewhere)?;
        let holds = |part: &[u8]| {
            super::certificates(&certificate_path)
                .is_ok_and(|found| found[0].windows(part.len()).any(|bytes| bytes == part))
        };
        ensure!(holds(key.public_key_raw()) && holds(b"telegpu lab authority"), elsewhere());
        return Ok(Issuer::new(parameters, key));
    }
    let key = KeyPair::generate()?;
    save(dir, "ca", &parameters.self_signed(&key)?.pem(), &key)?;
    Ok(Issuer::new(parameters, key))
}

fn save(dir: &Path, stem: &str, certificate: &str, key: &KeyPair) -> Result<[PathBuf; 2]> {
    let paths = [".pem", "-key.pem"].map(|ending| dir.join(format!("{stem}{ending}")));
    write_whole(&paths[1], key.serialize_pem().as_bytes(), true)?;
    write_whole(&paths[0], certificate.as_bytes(), false).map(|()| paths)
}
