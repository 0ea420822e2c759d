//! Puts the server's parts together, and takes them down in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use telegpu_front::auth::Users;
use telegpu_front::{Front, Listeners, LocalSocket, Port, Reload, bind, tls::Tls};
use telegpu_runtime::leases::Leases;
use telegpu_runtime::users::Quotas;
use telegpu_serving::Models;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::compile::ChildCompiler;
use crate::config::{Access, Config};
use crate::devices;
use crate::doctor::{self, Examiner, ServerDoctor};
use crate::owner_token::OwnerToken;

const RELOAD_PERIOD: Duration = Duration::from_millis(100);
/// A caller who has sent nothing for this long is taken to have finished, so a draining server need not wait for them.
const QUIET: Duration = Duration::from_secs(1);
/// Busy leases keep the port open for this share of the drain at most.
const SHARE_FOR_LEASES: f64 = 0.8;
const DRAIN_PERIOD: Duration = Duration::from_millis(25);

pub struct Server {
    pub address: SocketAddr,
    pub front: Arc<Front>,
    port: Port,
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
        let models = Models::start(
            config.models.clone(),
            config.allow_failed_models,
            config.limits,
            &supervisor,
            &users.server,
        )
        .await?;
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
        let port = telegpu_front::serve(&front, listeners).await?;
        tokio::spawn(keep_reloading(front.clone()));
        Ok(Self { address, front, port, _owner_token: owner_token })
    }

    /// Reports "not ready", opens no more leases, and lets the work die down within `limit`.
    ///
    /// A lease needs new calls and connections, so the port stays open while any is busy. Then callers are told to go
    /// elsewhere, early enough for the calls that they have begun.
    pub async fn drain(&self, limit: Duration) {
        let start = Instant::now();
        self.front.supervisor.draining.cancel();
        sleep(self.front.drain_notice).await;
        let _ = timeout_at(start + limit.mul_f64(SHARE_FOR_LEASES), self.leases_are_quiet()).await;
        let end = (start + limit).max(Instant::now() + QUIET.min(limit));
        tokio::select! {
            () = sleep_until(end) => {}
            () = self.calls_are_quiet() => {}
            // A lease in shared memory needs no connection to go on.
            _ = async { tokio::join!(self.port.close(), self.leases_are_quiet()) } => {}
        }
    }

    async fn leases_are_quiet(&self) {
        let is_busy =
            |idle_time| idle_time < QUIET || self.any_user_has(|quotas| quotas.incoming_bytes.used());
        while self.front.leases.idle_time().is_some_and(is_busy) {
            sleep(DRAIN_PERIOD).await;
        }
    }

    /// An idle stream keeps its connection open, so the end of all connections may never come.
    async fn calls_are_quiet(&self) {
        let mut latest_work = Instant::now();
        while latest_work.elapsed() < QUIET {
            sleep(DRAIN_PERIOD).await;
            let work = |quotas: &Quotas| {
                quotas.queued_commands.used() + quotas.single_calls.used() + quotas.incoming_bytes.used()
            };
            if self.any_user_has(work) {
                latest_work = Instant::now();
            }
        }
        self.leases_are_quiet().await;
    }

    fn any_user_has(&self, amount: impl Fn(&Quotas) -> u64) -> bool {
        self.front.users.all().iter().any(|user| amount(&user.quotas) > 0)
    }

    /// Ends every lease, and waits for the workers to leave and for the callers to be told.
    pub async fn stop(self) {
        self.front.supervisor.stop().await;
        let start = Instant::now();
        while self.any_user_has(|quotas| quotas.calls.used()) && start.elapsed() < QUIET {
            sleep(DRAIN_PERIOD).await;
        }
        // A call counts as closed before its last bytes are written, so they get a moment more.
        sleep(DRAIN_PERIOD).await;
    }
}

async fn keep_reloading(front: Arc<Front>) {
    loop {
        sleep(RELOAD_PERIOD).await;
        front.reload(Reload::WhenDue);
    }
}
