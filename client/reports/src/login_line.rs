//! The line that an admin hands to a new user.

use telegpu_client::login::{certificate_word, parse_address};
use telegpu_graph::{Quoted, Result, refuse};

/// Gives the `telegpu login` command for a server, which asks for the user's token.
/// `authority` is a certificate in PEM, and the line carries it as one word.
pub fn login_line(server: &str, authority: Option<&str>) -> Result<String> {
    if !server.chars().all(|letter| letter.is_ascii_alphanumeric() || "[]:/._-".contains(letter)) {
        refuse!(InvalidRequest, "{} is not a server's address; write HOST:PORT", Quoted(server));
    }
    parse_address(server)?;
    let scheme = if authority.is_some() && !server.contains("://") { "https://" } else { "" };
    let quote = if server.contains('[') { "'" } else { "" };
    let ca_flag = authority.and_then(certificate_word).map_or(String::new(), |word| format!(" --ca {word}"));
    Ok(format!("telegpu login {quote}{scheme}{server}{quote} --ask-token{ca_flag}"))
}
