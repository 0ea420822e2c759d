//! The state that all connections share.

use std::sync::Arc;
use std::time::Duration;

use telegpu_runtime::leases::Leases;
use telegpu_runtime::settings::Limits;
use telegpu_runtime::state::UsageHistory;
use telegpu_runtime::supervisor::Supervisor;
use telegpu_runtime::users::User;
use telegpu_serving::{Models, Requester};

use crate::auth::Users;
use crate::listen::LocalSocket;
use crate::{Doctor, Reload, tls::Tls};

/// What every request can reach.
pub struct Front {
    /// The server's name, a slash, and a random number that differs for each start.
    pub id: String,
    pub drain_notice: Duration,
    pub limits: Limits,
    pub users: Arc<Users>,
    pub tls: Option<Arc<Tls>>,
    pub same_host: Option<LocalSocket>,
    pub doctor: Box<dyn Doctor>,
    pub leases: Arc<Leases>,
    pub usage: Arc<UsageHistory>,
    pub models: Arc<Models>,
    pub supervisor: Arc<Supervisor>,
}

impl Front {
    /// Reloads the users file and the certificates.
    pub fn reload(&self, when: Reload) {
        self.users.reload(when);
        if let Some(tls) = &self.tls {
            tls.reload(when);
        }
    }

    /// Reloads the users file and the certificates now, changed or not. A change that may be half written
    /// gets time to settle first.
    pub async fn reload_now(&self) {
        self.reload(Reload::Now);
        let settles_at = self.users.settles_at().max(self.tls.as_ref().and_then(|tls| tls.settles_at()));
        if let Some(time) = settles_at {
            tokio::time::sleep_until(time.into()).await;
            self.reload(Reload::WhenDue);
        }
    }

    pub(crate) fn requester(&self, user: User) -> Requester {
        Requester {
            backlog: self.leases.backlog_without_lease(&user),
            background: self.leases.background(&user),
            user,
        }
    }

    pub(crate) fn has_stale_files(&self) -> bool {
        self.reload_problems().next().is_some()
    }

    pub fn reload_problems(&self) -> impl Iterator<Item = String> {
        self.users.problem().into_iter().chain(self.tls.as_ref().and_then(|tls| tls.problem()))
    }

    /// Fails if the server should get no traffic: it is draining, or lacks a working device or a model.
    pub fn check_ready(&self) -> telegpu_graph::Result<()> {
        self.supervisor.check_not_draining()?;
        self.supervisor.place(None)?;
        self.models.check_ready()
    }
}
