//! A certificate as a PEM file, and as the single word that a login line carries.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use telegpu_graph::{Reason, Result, refuse};

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// Returns the first certificate of a PEM text as one word, which [`read_certificate`] takes in place of a path.
pub fn certificate_word(pem: &str) -> Option<String> {
    let (_, rest) = pem.split_once(BEGIN)?;
    let (body, _) = rest.split_once(END)?;
    Some(body.split_whitespace().collect())
}

/// Reads a certificate in PEM from a file, or from the word in a login line.
pub fn read_certificate(place: &Path) -> Result<String> {
    let word = place.to_str().filter(|word| word.starts_with("MI") && word.len() > 100);
    if let Some(word) = word.filter(|_| !place.exists()) {
        // DER begins with its own length, which shows a word that was cut short.
        let is_whole = |der: Vec<u8>| der.len() == 4 + usize::from(u16::from_be_bytes([der[2], der[3]]));
        if !BASE64_STANDARD.decode(word).is_ok_and(is_whole) {
            refuse!(
                InvalidRequest,
                "the certificate after --ca is cut short; copy the whole line, as one line"
            );
        }
        return Ok(format!("{BEGIN}\n{word}\n{END}\n"));
    }
    let text = std::fs::read(place).map_err(|error| {
        Reason::InvalidRequest.error(format!("cannot read the certificate {}: {error}", place.display()))
    })?;
    match encoding_rs::UTF_8.decode(&text) {
        (pem, ..) if pem.contains(BEGIN) => Ok(pem.into_owned()),
        _ => refuse!(
            InvalidRequest,
            "{} holds no certificate in PEM; ask the server's admin for it",
            place.display()
        ),
    }
}
