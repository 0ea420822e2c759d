//! Puts the server's parts together, and takes them down in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use telegpu_front::auth::Users;
use telegpu_front::{Front, Listeners, LocalSocket, Reload, bind, tls::Tls};
use telegpu_runtime::leases::Leases;
use telegpu_serving::Models;

use crate::compile::ChildCompiler;
use crate::config::{Access, Config};
use crate::devices;
use crate::doctor::{self, Examiner, ServerDoctor};
use crate::owner_token::OwnerToken;

const RELOAD_PERIOD: Duration = Duration::from_millis(100);
/// A caller who has sent nothing for this long is taken to have finished, so a draining server need not wait for them.
const QUIET: Duration = Duration::from_secs(1);
const DRAIN_PERIOD: Duration = Duration::from_millis(25);

pub struct Server {
    pub address: SocketAddr,
    pub front: Arc<Front>,
    _owner_token: Option<OwnerToken>,
}

impl Server {
    /// Returns once every device has passed real work and every model is warm, or is left out.
    pub async fn start(address: SocketAddr, access: Access, config: Config) -> Result<Self> {
        let listed_users =
            access.users.clone().map(|path| Users::from_file(path, config.limits)).transpose()?;
        let tls = access.tls_files().map(Tls::load).transpose()?;
        let listener = bind(address, "--listen")?;
        let address = listener.local_addr()?;
        let owner_token = (listed_users.is_none() && !access.insecure).then(|| OwnerToken::create(address));
        let owner = owner_token.as_ref().map(|token| (token.digest(), token.remedy()));
        let users = listed_users.map_or_else(|| Users::anyone(owner, config.limits), Ok)?;
        let local_socket = (!config.tuning.no_same_host).then(LocalSocket::open).transpose();
        let (same_host, local) = local_socket
            .context("cannot open a socket for clients on this machine (--no-same-host does without)")?
            .unzip();
        let mut diagnosis = doctor::choose_backend(&config).await?;
        let supervisor = Arc::new(devices::start(&config, &mut diagnosis, &users.server).await?);
        let models = Models::start(config.models.clone(), config.limits, &supervisor, &users.server).await?;
        let compiler = ChildCompiler { limits: config.limits, libraries: diagnosis.selection() };
        let examiner = Examiner::new(config.libraries.survey_options());
        let front = Arc::new(Front {
            id: format!("{}/{:016x}", config.proxy.server_name(), rand::random::<u64>()),
            drain_notice: config.proxy.drain_notice,
            limits: config.limits,
            leases: Leases::new(config.limits, Box::new(compiler)),
            doctor: Box::new(ServerDoctor { diagnosis, examiner, supervisor: supervisor.clone() }),
            models,
            supervisor,
            users,
            tls,
            same_host,
        });
        let listeners =
            Listeners { tcp: listener, local, threads: config.tuning.threads(), spin: config.tuning.spin() };
        telegpu_front::serve(&front, listeners).await?;
        tokio::spawn(keep_reloading(front.clone()));
        Ok(Self { address, front, _owner_token: owner_token })
    }

    /// Reports "not ready", and opens no more leases. Returns once `--drain-notice` has passed and the work
    /// has died down.
    pub async fn drain(&self) {
        self.front.supervisor.draining.cancel();
        let start = Instant::now();
        let mut latest_work = None;
        loop {
            tokio::time::sleep(DRAIN_PERIOD).await;
            if self.front.users.all().iter().any(|user| {
                user.quotas.queued_commands.used()
                    + user.quotas.single_calls.used()
                    + user.quotas.incoming_bytes.used()
                    > 0
            }) {
                latest_work = Some(Instant::now());
            }
            if latest_work.is_none_or(|latest| latest.elapsed() >= QUIET)
                && self.front.leases.idle_time() >= QUIET
                && start.elapsed() >= self.front.drain_notice
            {
                return;
            }
        }
    }

    /// Ends every lease, and waits for the workers to leave and for the callers to be told.
    pub async fn stop(self) {
        self.front.supervisor.stop().await;
        let start = Instant::now();
        while self.front.users.all().iter().any(|user| user.quotas.calls.used() > 0)
            && start.elapsed() < QUIET
        {
            tokio::time::sleep(DRAIN_PERIOD).await;
        }
        // A call counts as closed before its last bytes are written, so they get a moment more.
        tokio::time::sleep(DRAIN_PERIOD).await;
    }
}

async fn keep_reloading(front: Arc<Front>) {
    loop {
        tokio::time::sleep(RELOAD_PERIOD).await;
        front.reload(Reload::WhenDue);
    }
}
