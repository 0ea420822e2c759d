//! A connection to a server, and the calls that need no lease.

use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;
use telegpu_client::login::{self, Login};
use telegpu_client::{Credentials, Options};
use telegpu_recorder::Manner;
use telegpu_reports::doctor::{Link, Report};

use crate::engine::{Engine, ForkGuarded};
use crate::error::Result;
use crate::lease::Lease;
use crate::served::Models;

#[pyclass(frozen, module = "telegpu._native")]
pub struct Connection {
    connection: ForkGuarded<telegpu_client::Connection>,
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
        let found = login::find(&address.map_or_else(login::default_server, Ok)?)?;
        let given = Credentials::of_files(files.each_ref().map(Option::as_deref))?.token(token);
        Self::open(py, Login { server: found.server, credentials: given.or(found.credentials) })
    }

    /// Makes a new connection to the same server, with an engine of its own.
    fn reconnect(&self, py: Python) -> Result<Self> {
        Self::open(py, self.login.clone())
    }

    /// Gives the connection of a lease. Behind a proxy, its calls go to the lease's own server.
    fn for_lease(&self, lease: &Lease) -> Result<Self> {
        let (recorder, engine) = lease.0.get()?;
        Ok(Self {
            connection: ForkGuarded::new(recorder.client().connection(), engine),
            login: self.login.clone(),
        })
    }

    #[getter]
    fn address(&self) -> Result<&str> {
        Ok(self.connection.get()?.0.address())
    }

    /// Takes a lease. Call it only once for a connection, since an engine watches one lease.
    fn lease(
        &self,
        py: Python,
        device: Option<u32>,
        own_kernels: bool,
        same_host: Option<bool>,
        label: Option<String>,
        program: String,
    ) -> Result<Lease> {
        let (_, engine) = self.connection.get()?;
        let options = self.options(device, same_host).own_kernels(own_kernels).label(label).program(program);
        let client = engine.wait(py, options.connect(&self.login.server))?;
        engine.watch_lease(&client);
        Ok(Lease::new(client, Manner::Arrays, engine))
    }

    fn models(&self) -> Result<Models> {
        let (connection, engine) = self.connection.get()?;
        Ok(Models(ForkGuarded::new(connection.clone(), engine)))
    }

    /// Gives the doctor's report as JSON and as text. A server that cannot be reached is a finding, not an error.
    fn examine(&self, py: Python, device: Option<u32>, same_host: Option<bool>) -> Result<(String, String)> {
        let (connection, engine) = self.connection.get()?;
        let measure_link = async {
            let gpu = self.options(device, same_host).connect(&self.login.server).await?;
            let link = Link::measure(&gpu).await;
            // A lease that cannot be closed expires by itself.
            drop(gpu.close().await);
            Ok::<_, telegpu_client::Error>(link)
        };
        let examination = Report::examine(connection, &self.login.credentials, None, measure_link);
        let report = engine.wait(py, async { Ok(examination.await) })?;
        Ok((json!(report).to_string(), report.text()))
    }
}

impl Connection {
    fn options(&self, device: Option<u32>, same_host: Option<bool>) -> Options {
        let options = Options::default().device(device).credentials(self.login.credentials.clone());
        match same_host {
            Some(is_used) => options.same_host(is_used),
            None => options,
        }
    }

    fn open(py: Python, login: Login) -> Result<Self> {
        let engine = Engine::start()?;
        let connection =
            engine.wait(py, async { telegpu_client::Connection::with(&login.server, &login.credentials) })?;
        Ok(Self { connection: ForkGuarded::new(connection, &engine), login })
    }
}
