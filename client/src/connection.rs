//! A server's address, and calls that need no lease.

use std::net::IpAddr;
use std::time::Duration;

use telegpu_graph::{Error, Quoted, Reason, Result, printable, refuse};
use telegpu_proto::v1::diagnostics_service_client::DiagnosticsServiceClient;
use telegpu_proto::v1::{GetServerInfoRequest, ListDevicesRequest};
use telegpu_proto::{error_from_status, http2};
use tonic::transport::{Channel, Endpoint, Uri};
use tonic::{Code, Response, Status};

use crate::diagnostics::{Device, ServerInfo};

/// How long a server may take to answer a call that does no work.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// The way to a server. It connects when first used, and again after a loss.
#[derive(Clone, Debug)]
pub struct Connection {
    endpoint: Endpoint,
    pub(crate) channel: Channel,
}

impl Connection {
    /// Takes `HOST:PORT` for this machine, and `http://HOST:PORT` for any. Must be called in a tokio runtime.
    pub fn new(address: &str) -> Result<Self> {
        let endpoint = Endpoint::from(parse_address(address)?)
            .connect_timeout(PATIENCE)
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_frame_size(http2::MAX_FRAME)
            .http2_keep_alive_interval(http2::KEEP_ALIVE)
            .keep_alive_while_idle(true);
        Ok(Self { channel: endpoint.connect_lazy(), endpoint })
    }

    pub async fn server_info(&self) -> Result<ServerInfo> {
        self.promptly(
            DiagnosticsServiceClient::new(self.channel.clone()).get_server_info(GetServerInfoRequest {}),
        )
        .await
    }

    pub async fn devices(&self) -> Result<Vec<Device>> {
        let listed = self
            .promptly(DiagnosticsServiceClient::new(self.channel.clone()).list_devices(ListDevicesRequest {}))
            .await;
        Ok(listed?.devices)
    }

    /// Another connection to the same server.
    pub(crate) fn sibling(&self) -> Channel {
        self.endpoint.connect_lazy()
    }

    pub(crate) async fn promptly<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        self.within(PATIENCE, call).await
    }

    pub(crate) async fn within<T>(
        &self,
        patience: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        match tokio::time::timeout(patience, call).await {
            Ok(answer) => answer.map(Response::into_inner).map_err(|status| self.explain(&status)),
            Err(_) => Err(self.unreachable(&format!("no answer in {patience:?}"))),
        }
    }

    pub(crate) fn explain(&self, status: &Status) -> Error {
        error_from_status(status).unwrap_or_else(|| {
            let root =
                std::iter::successors(std::error::Error::source(status), |error| error.source()).last();
            match (root, status.code()) {
                (Some(root), _) => self.unreachable(&root.to_string()),
                (None, Code::Unimplemented) => self.unreachable("what answers there is not a telegpu server"),
                (None, code) => self.unreachable(&format!("{code:?}: {}", status.message())),
            }
        })
    }

    pub(crate) fn unreachable(&self, why: &str) -> Error {
        let server = self.endpoint.uri().authority().map_or("", |authority| authority.as_str());
        Reason::Unreachable.error(format!(
            "cannot reach the server at {server}: {}. Check the address, and that telegpud is running",
            printable(why)
        ))
    }
}

fn parse_address(address: &str) -> Result<Uri> {
    let (scheme, rest) = address.trim().split_once("://").unwrap_or(("", address.trim()));
    let rest = rest.trim_end_matches('/');
    let is_whole =
        |uri: &Uri| uri.port().is_some() && uri.host() != Some("") && !rest.contains(['/', '@', '?', '#']);
    let Some(uri) = format!("http://{rest}").parse().ok().filter(is_whole) else {
        refuse!(
            InvalidRequest,
            "{} is not a server's address; write HOST:PORT, such as 127.0.0.1:7171",
            Quoted(address)
        );
    };
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback());
    match scheme.to_ascii_lowercase().as_str() {
        "http" => Ok(uri),
        "" if is_loopback => Ok(uri),
        "" | "https" => refuse!(
            InvalidRequest,
            "{} calls for TLS, which this version lacks. Use an SSH tunnel, or write http://{rest} to send plain text",
            Quoted(address)
        ),
        _ => refuse!(
            InvalidRequest,
            "the scheme {} is unknown; write HOST:PORT or http://HOST:PORT",
            Quoted(scheme)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_leaves_this_machine_only_when_asked_for() {
        for address in ["127.0.0.1:1", "localhost:1", "[::1]:1", " http://gpu.example:1/ "] {
            assert_eq!(parse_address(address).map(|uri| uri.port_u16()), Ok(Some(1)), "{address}");
        }
        for address in ["gpu.example:1", "192.0.2.1:1", "https://127.0.0.1:1"] {
            assert!(parse_address(address).unwrap_err().message().contains("TLS"), "{address}");
        }
    }

    #[test]
    fn half_an_address_is_refused() {
        for address in ["", "localhost", ":7171", "7171", "localhost:99999", "localhost:1/v1", "a b:1"] {
            assert!(parse_address(address).unwrap_err().message().contains("write HOST:PORT"), "{address}");
        }
    }
}
