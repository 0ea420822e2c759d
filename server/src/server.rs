//! Putting the parts together.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tonic_health::server::HealthReporter;

use crate::config::{Config, Limits};
use crate::doctor::{self, Diagnosis, Examiner};
use crate::leases::Leases;
use crate::supervisor::Supervisor;
use crate::{listen, middleware, rpc};

/// What every request can reach.
pub struct Front {
    /// Differs for each start.
    pub id: String,
    pub limits: Limits,
    pub diagnosis: Diagnosis,
    pub examiner: Examiner,
    pub leases: Arc<Leases>,
    pub supervisor: Supervisor,
}

pub struct Server {
    pub address: SocketAddr,
    pub front: Arc<Front>,
}

impl Server {
    /// Returns once every device has passed real work, or is left out.
    pub async fn start(address: SocketAddr, config: Config) -> Result<Self> {
        let listener = bind(address, "--listen").await?;
        let mut diagnosis = doctor::choose_backend(&config).await?;
        let health = HealthReporter::new();
        let front = Arc::new(Front {
            id: format!("{:016x}", rand::random::<u64>()),
            limits: config.limits,
            leases: Leases::new(config.limits, diagnosis.selection()),
            examiner: Examiner::new(config.libraries.clone()),
            supervisor: Supervisor::start(&config, &mut diagnosis, &health).await?,
            diagnosis,
        });
        let address = listener.local_addr()?;
        listen::serve(
            listener,
            middleware::around(rpc::routes(&front, health).await?),
            config.tuning.spin(),
        )?;
        Ok(Self { address, front })
    }

    /// Ends every lease, and waits for the workers to leave.
    pub async fn stop(self) {
        self.front.supervisor.stop().await;
    }
}

pub async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address} (choose another address with {flag})"))
}
