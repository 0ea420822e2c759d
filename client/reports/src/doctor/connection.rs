//! Finds out why a connection fails: its name, its socket, TLS, the token, or what answers there.

use std::io::ErrorKind;
use std::time::Duration;

use telegpu_client::diagnostics::{Finding, ServerInfo, Severity};
use telegpu_client::{Connection, Credentials, Transport};
use telegpu_graph::{Reason, printable};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

/// A name's lookup, and opening a socket, may each take this long.
const TIMEOUT: Duration = Duration::from_secs(10);
const SHOW_A_CERTIFICATE: &str =
    "Such a server wants a client certificate from its own authority; name it with --cert and --key";

fn finding(code: &str, message: String, remedy: impl Into<String>) -> Finding {
    Finding::new(code, Severity::Error, printable(&message), remedy)
}

/// rustls's errors reach the caller only as text.
fn is_about_certificates(text: &str) -> bool {
    ["certificate", "Certificate", "received fatal alert"].iter().any(|words| text.contains(words))
}

/// Asks the server about itself. If that fails, it tries the layers one by one, and names the first that fails.
pub async fn check_connection(
    connection: &Connection,
    credentials: &Credentials,
) -> Result<ServerInfo, Finding> {
    let server = connection.address();
    let uses_tls = connection.transport() == Transport::Tls;
    check_socket(server).await?;
    let error = match connection.server_info().await {
        Ok(info) if !info.version.is_empty() => return Ok(info),
        Ok(_) => Reason::Unknown.error("it has no version"),
        Err(error) => error,
    };
    if matches!(error.reason(), Reason::Unauthenticated | Reason::PermissionDenied) {
        let problem = if credentials.has_token() {
            "does not accept this token"
        } else {
            "wants a token, and none was given"
        };
        return Err(finding(
            "TOKEN_REFUSED",
            format!("{server} {problem}"),
            "Ask its admin for a `telegpu login` line, or set TELEGPU_SERVER and TELEGPU_TOKEN",
        ));
    }
    let cause = error.message().split_once(": ").map_or(error.message(), |(_, cause)| cause);
    let cause = cause.split_once(". Check").map_or(cause, |(cause, _)| cause);
    if uses_tls && is_about_certificates(cause) {
        let remedy = if cause.contains("received fatal alert") {
            SHOW_A_CERTIFICATE
        } else {
            "Name the server's certificate with --ca or TELEGPU_CA, and use a host name that the certificate lists"
        };
        return Err(finding("TLS_FAILED", format!("TLS with {server} failed: {cause}"), remedy));
    }
    if cause.starts_with("no answer in") {
        let remedy =
            "If that is telegpud, it is stopped or overloaded: look at its machine. Else check the port";
        return Err(finding(
            "NO_ANSWER",
            format!("{server} takes the connection, but gives {cause}"),
            remedy,
        ));
    }
    Err(match answers_in_the_other_scheme(server, uses_tls).await {
        true if uses_tls => finding(
            "TLS_FAILED",
            format!("{server} speaks plain text, not TLS"),
            format!("Write http://{server}, if you trust the network"),
        ),
        true => finding(
            "TLS_FAILED",
            format!("{server} speaks TLS, not plain text"),
            format!("Write https://{server}"),
        ),
        // In TLS 1.3 the server's alert comes after the handshake, and is lost if a write fails first.
        false
            if uses_tls
                && ["roken pipe", "reset", "closed", "canceled"].iter().any(|word| cause.contains(word)) =>
        {
            finding(
                "TLS_FAILED",
                format!("{server} hangs up after TLS has begun, as with mutual TLS: {cause}"),
                SHOW_A_CERTIFICATE,
            )
        }
        false => finding(
            "NOT_TELEGPU",
            format!("something listens at {server}, but it does not answer as a telegpu server: {cause}"),
            "Check the port: it is the one in telegpud's --listen, not --http. A proxy on the way must pass gRPC",
        ),
    })
}

async fn check_socket(server: &str) -> Result<(), Finding> {
    let unknown = |why: String| {
        finding(
            "NAME_NOT_FOUND",
            format!("the name in {server} has no address: {why}"),
            "Check its spelling, and your VPN or DNS",
        )
    };
    let addresses = timeout(TIMEOUT, lookup_host(server))
        .await
        .map_err(|_| unknown(format!("no answer in {TIMEOUT:?}")))?;
    let addresses = Vec::from_iter(addresses.map_err(|error| unknown(error.to_string()))?);
    let why = match timeout(TIMEOUT, TcpStream::connect(&*addresses)).await {
        Ok(Ok(_)) => return Ok(()),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
            let remedy = "Start telegpud there, or name another server with --server or TELEGPU_SERVER. By default it listens on loopback only";
            return Err(finding(
                "CONNECTION_REFUSED",
                format!("nothing listens at {server}: the connection was refused"),
                remedy,
            ));
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {TIMEOUT:?}"),
    };
    Err(finding(
        "UNREACHABLE",
        format!("cannot reach {server}: {why}"),
        "Check that the machine is up, and that no firewall is in the way",
    ))
}

/// Tries TLS in place of plain text, or the reverse. No token is sent, since the attempt may be in plain text.
async fn answers_in_the_other_scheme(server: &str, uses_tls: bool) -> bool {
    // It trusts nobody, since a complaint about the certificate proves TLS as well as success does.
    let address = format!("{}://{server}", if uses_tls { "http" } else { "https" });
    let Ok(other) = Connection::with(&address, &Credentials::default().authority(String::new())) else {
        return false;
    };
    match other.server_info().await {
        Ok(_) => true,
        Err(error) => error.reason() == Reason::Unauthenticated || is_about_certificates(error.message()),
    }
}
