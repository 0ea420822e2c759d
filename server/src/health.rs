//! `telegpud health` asks a server whether it is ready. It serves where there is no curl, as in a container.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use telegpu_graph::printable;
use telegpu_runtime::settings::values;

use crate::serve::Serve;

const MAX_ANSWER_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Arguments {
    /// The server's --http address
    #[arg(long, env = "TELEGPU_HTTP", value_name = "ADDR", value_parser = values::socket_address)]
    http: Option<SocketAddr>,
    /// Or its config file, which has that address
    #[arg(long, env = "TELEGPU_CONFIG", value_name = "FILE", required_unless_present = "http")]
    config: Option<PathBuf>,
    /// Ask only whether it runs, not whether it is ready
    #[arg(long)]
    live: bool,
    /// How long to wait for the answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = values::time_limit)]
    timeout: Duration,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let address = arguments.address()?;
    let answer = get(address, if arguments.live { "/healthz" } else { "/readyz" });
    let answer = tokio::time::timeout(arguments.timeout, answer)
        .await
        .with_context(|| format!("{address} gives no answer in {:?}", arguments.timeout))?
        .with_context(|| format!("cannot reach {address} (is telegpud running, with --http?)"))?;
    let (status, text) = answer;
    ensure!(status != StatusCode::SERVICE_UNAVAILABLE, "not ready: {}", text.trim());
    ensure!(
        status == StatusCode::OK,
        "{address} does not answer as telegpud's --http port does; check the port"
    );
    Ok(writeln!(std::io::stdout(), "{}", printable(text.trim()))?)
}

impl Arguments {
    fn address(&self) -> Result<SocketAddr> {
        let mut address = match self.http {
            Some(address) => address,
            None => {
                let path = self.config.clone().unwrap_or_default();
                let (_, text) =
                    Serve::defaults_in(&path)?.into_iter().find(|(key, _)| key == "http").with_context(
                        || format!("{} has no http; add it, and restart the server", path.display()),
                    )?;
                values::socket_address(&text).map_err(anyhow::Error::msg)?
            }
        };
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Ok(address)
    }
}

async fn get(address: SocketAddr, path: &str) -> Result<(StatusCode, String)> {
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let response = client.get(format!("http://{address}{path}").parse()?).await?;
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES)
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)?;
    Ok((status, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
}
