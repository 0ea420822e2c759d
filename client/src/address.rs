//! Parses a server's address, as users write it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use telegpu_graph::{Quoted, Result, refuse};
use tonic::transport::Uri;

/// Returns the host, without the brackets of an IPv6 address.
pub fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// Returns the socket addresses of an address on loopback, and none for any other. No resolver is asked.
pub fn loopback_addresses(uri: &Uri) -> Vec<SocketAddr> {
    let hosts: Vec<IpAddr> = match bare_host(uri) {
        name if name.eq_ignore_ascii_case("localhost") => {
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
        }
        host => Vec::from_iter(host.parse().ok().filter(|ip: &IpAddr| ip.to_canonical().is_loopback())),
    };
    hosts.into_iter().map(|ip| SocketAddr::new(ip, uri.port_u16().unwrap_or_default())).collect()
}

/// Parses a server's address. Without a scheme, it means plain text on loopback and TLS elsewhere.
pub fn parse_address(address: &str) -> Result<Uri> {
    let (scheme, rest) = address.trim().split_once("://").unwrap_or(("", address.trim()));
    let rest = rest.trim_end_matches('/');
    let is_whole =
        |uri: &Uri| uri.port().is_some() && uri.host() != Some("") && !rest.contains(['/', '@', '?', '#']);
    let [Some(uri), Some(secure)] =
        ["http", "https"].map(|scheme| format!("{scheme}://{rest}").parse().ok().filter(is_whole))
    else {
        refuse!(
            InvalidRequest,
            "{} is not a server's address; write HOST:PORT, such as 127.0.0.1:7171",
            Quoted(address)
        );
    };
    let is_loopback = !loopback_addresses(&uri).is_empty();
    match scheme.to_ascii_lowercase().as_str() {
        "http" => Ok(uri),
        "" if is_loopback => Ok(uri),
        "" | "https" => Ok(secure),
        _ => refuse!(
            InvalidRequest,
            "the scheme {} is unknown; write HOST:PORT, http://HOST:PORT or https://HOST:PORT",
            Quoted(scheme)
        ),
    }
}

/// Says whether `address` names `server`. An address without a scheme matches either scheme.
pub fn names_server(address: &str, server: &str) -> bool {
    let (Ok(given), Ok(known)) = (parse_address(address), parse_address(server)) else { return false };
    given.authority() == known.authority() && (given.scheme() == known.scheme() || !address.contains("://"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_leaves_this_machine_only_when_asked_for() {
        for address in ["127.0.0.1:1", "localhost:1", "[::1]:1", " http://gpu.example:1/ "] {
            assert_eq!(parse_address(address).unwrap().scheme_str(), Some("http"), "{address}");
        }
        for address in ["gpu.example:1", "192.0.2.1:1", "https://127.0.0.1:1"] {
            assert_eq!(parse_address(address).unwrap().scheme_str(), Some("https"), "{address}");
        }
    }

    #[test]
    fn half_an_address_is_refused() {
        for address in ["", "localhost", ":7171", "7171", "localhost:99999", "localhost:1/v1", "a b:1"] {
            assert!(parse_address(address).unwrap_err().message().contains("write HOST:PORT"), "{address}");
        }
    }
}
