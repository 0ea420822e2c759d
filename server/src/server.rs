//! Puts the server's parts together, and takes them down in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use telegpu_front::auth::Users;
use telegpu_front::{Front, Listeners, LocalSocket, Port, Reload, bind, tls::Tls};
use telegpu_runtime::leases::Leases;
use telegpu_runtime::parking::Parking;
use telegpu_runtime::state::{StateFolder, UsageHistory};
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
/// A lease that is saved loses nothing, so only a short job is worth waiting for.
const WAIT_BEFORE_SAVING: Duration = Duration::from_secs(3);
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
/// A crash loses the usage of at most this many samples.
const SAMPLES_PER_WRITE: u32 = 10;
const DRAIN_PERIOD: Duration = Duration::from_millis(25);

pub struct Server {
    pub address: SocketAddr,
    pub front: Arc<Front>,
    port: Port,
    /// Whether it has a state folder, in which leases outlive it.
    pub keeps_leases: bool,
    _owner_token: Option<OwnerToken>,
}

impl Server {
    /// Returns once every device has passed real work and every model is warm, or is left out.
    pub async fn start(address: SocketAddr, access: Access, config: Config) -> Result<Self> {
        let listed_users =
            access.users.clone().map(|path| Users::from_file(path, config.limits)).transpose()?;
        let tls = access.tls_files().map(Tls::load).transpose()?;
        let folder = config.state.as_deref().map(StateFolder::open).transpose()?;
        let usage = UsageHistory::open(folder.as_deref())?;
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
        let budget = config.limits.park_memory.unwrap_or_else(|| telegpu_cpu::machine_bytes() / 2);
        let parking = Parking::new(&supervisor, &users.server.book, config.limits, budget, folder);
        let models = Models::start(
            config.models.clone(),
            config.allow_failed_models,
            config.limits,
            &supervisor,
            &parking,
            &users.server,
        )
        .await?;
        let compiler = ChildCompiler { limits: config.limits, libraries: diagnosis.selection() };
        let leases = Leases::new(config.limits, Box::new(compiler), supervisor.clone(), parking);
        leases.load(&users.all()).context("cannot list the leases in the state folder")?;
        let examiner = Examiner::new(config.libraries.survey_options());
        let front = Arc::new(Front {
            id: format!("{}/{:016x}", config.proxy.server_name(), rand::random::<u64>()),
            drain_notice: config.proxy.drain_notice,
            limits: config.limits,
            leases,
            usage,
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
        tokio::spawn(keep_counting_usage(front.clone()));
        Ok(Self { address, front, port, keeps_leases: config.state.is_some(), _owner_token: owner_token })
    }

    /// Reports "not ready", opens no more leases, and lets the leases' work die down. They need new calls and connections,
    /// so the port stays open.
    pub async fn let_leases_finish(&self, limit: Duration) {
        let start = Instant::now();
        self.front.supervisor.draining.cancel();
        sleep(self.front.drain_notice).await;
        let share = limit.mul_f64(SHARE_FOR_LEASES);
        let time = if self.keeps_leases { share.min(WAIT_BEFORE_SAVING) } else { share };
        let _ = timeout_at(start + time, self.leases_are_quiet()).await;
    }

    /// Puts every lease into the state folder. It may take `limit` beyond `work_ends`, and the commands under way may use half of that.
    pub async fn save_leases(&self, work_ends: Instant, limit: Duration) {
        self.front.supervisor.draining.cancel();
        let saving = self.front.leases.save_all(work_ends + limit / 2);
        if timeout_at(work_ends.max(Instant::now()) + limit, saving).await.is_err() {
            self.front.leases.give_up_unsaved(&format!("that took more than {limit:?} (--save-time)")).await;
        }
    }

    /// Tells callers to go elsewhere, and waits for the calls that they have begun, until `end` or for a moment more.
    pub async fn let_calls_finish(&self, end: Instant, limit: Duration) {
        let end = end.max(Instant::now() + QUIET.min(limit));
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

    /// Ends every lease that is not saved, and waits for the workers to leave and for the callers to be told.
    pub async fn stop(self) {
        if self.keeps_leases {
            self.front.leases.give_up_unsaved("it was opened too late").await;
        }
        self.front.usage.sample(self.front.users.all());
        drop(self.front.usage.write().await);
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

/// A failure to write is logged where it happens, and the next write makes up for it.
async fn keep_counting_usage(front: Arc<Front>) {
    loop {
        for _ in 0..SAMPLES_PER_WRITE {
            sleep(SAMPLE_PERIOD).await;
            front.usage.sample(front.users.all());
        }
        drop(front.usage.write().await);
    }
}
