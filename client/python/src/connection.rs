//! The way to a server, and the calls that need no lease.

use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;
use telegpu_client::diagnostics::machine_text;
use telegpu_client::{Credentials, Login, Options};

use crate::engine::{Engine, Hosted};
use crate::error::Result;
use crate::lease::Lease;
use crate::served::Models;

#[pyclass(frozen, module = "telegpu._native")]
pub struct Connection {
    way: Hosted<telegpu_client::Connection>,
    login: Login,
}

#[pymethods]
impl Connection {
    /// `files` are the authority, the client's certificate and its key. What is not given comes from the
    /// environment or the saved login.
    #[new]
    fn new(
        py: Python,
        address: Option<String>,
        token: Option<String>,
        files: [Option<PathBuf>; 3],
    ) -> Result<Self> {
        let found = Login::find(&address.map_or_else(Login::default_server, Ok)?)?;
        let given = Credentials::of_files(files.each_ref().map(Option::as_deref))?.token(token);
        Self::to(py, Login::new(found.server, given.or(found.credentials)))
    }

    /// A connection to the same server, with an engine of its own.
    fn again(&self, py: Python) -> Result<Self> {
        Self::to(py, self.login.clone())
    }

    /// Behind a proxy, its calls go to the lease's own server.
    fn beside(&self, lease: &Lease) -> Result<Self> {
        let (client, engine) = lease.0.get()?;
        Ok(Self { way: Hosted::new(client.connection(), engine), login: self.login.clone() })
    }

    #[getter]
    fn address(&self) -> Result<&str> {
        Ok(self.way.get()?.0.address())
    }

    /// Call it once for a connection.
    fn lease(
        &self,
        py: Python,
        device: Option<u32>,
        own_kernels: bool,
        same_host: Option<bool>,
    ) -> Result<Lease> {
        let (_, engine) = self.way.get()?;
        let options = Options::default().device(device).own_kernels(own_kernels);
        let options = same_host.into_iter().fold(options, Options::same_host);
        let client = engine
            .wait(py, options.credentials(self.login.credentials.clone()).connect(&self.login.server))?;
        engine.look_after(&client);
        Ok(Lease(Hosted::new(client, engine)))
    }

    fn models(&self) -> Result<Models> {
        let (way, engine) = self.way.get()?;
        Ok(Models(Hosted::new(way.clone(), engine)))
    }

    fn ping(&self, py: Python) -> Result<()> {
        let (way, engine) = self.way.get()?;
        engine.wait(py, way.server_info()).map(drop)
    }

    /// As JSON. A server that cannot be reached is a finding, not an error.
    fn examine(&self, py: Python) -> Result<String> {
        let (way, engine) = self.way.get()?;
        let report = engine.wait(py, async {
            let server = match way.check().await {
                Ok(server) => server,
                Err(finding) => return Ok(json!({"findings": [finding]})),
            };
            let (devices, (machine, findings)) = (way.devices().await?, way.examine().await?);
            let text = machine_text(&machine);
            Ok(json!({"server": server, "devices": devices, "machine": machine, "machine_text": text, "findings": findings}))
        })?;
        Ok(report.to_string())
    }
}

impl Connection {
    fn to(py: Python, login: Login) -> Result<Self> {
        let engine = Engine::start()?;
        let way =
            engine.wait(py, async { telegpu_client::Connection::with(&login.server, &login.credentials) })?;
        Ok(Self { way: Hosted::new(way, &engine), login })
    }
}
