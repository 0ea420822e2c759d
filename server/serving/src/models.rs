//! Loads and unloads models, and finds them by name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use telegpu_graph::{Error, Quoted, Reason, Result, printable, quoted_list, refuse};
use telegpu_proto::v1::{ModelInfo, ModelState};
use telegpu_runtime::parking::Parking;
use telegpu_runtime::settings::Limits;
use telegpu_runtime::supervisor::Supervisor;
use telegpu_runtime::users::User;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Notify};

use crate::folder::{Folder, ModelVersion, Versions};
use crate::host::Host;
use crate::model::Model;
use crate::statistics::Statistics;
use crate::text_model::TextModel;
use crate::{Served, batch_tokens, reading, trial};

pub struct Models {
    folder: Folder,
    host: Arc<Host>,
    entries: RwLock<BTreeMap<String, Entry>>,
    /// These outlive a load, since a counter that falls would look like a restart.
    statistics: RwLock<BTreeMap<(String, u64), Arc<Statistics>>>,
    /// Loads and unloads follow one another, which also bounds the memory that they take.
    changing: Mutex<()>,
    /// The runtime on which loads run, so that they hold up no connection's thread.
    runtime: Handle,
}

#[derive(Default)]
struct Entry {
    served: BTreeMap<u64, Arc<Served>>,
    is_loading: bool,
    /// Whether the server is not ready for the sake of this model, which failed at the start.
    holds_back: bool,
    /// Why the latest load failed.
    problem: Option<Error>,
}

impl Models {
    /// Serves each model as its version policy says. Unless failures are allowed, one keeps the server from being ready,
    /// so that a bad rollout never replaces good servers.
    pub async fn start(
        folder: Option<PathBuf>,
        allows_failures: bool,
        limits: Limits,
        supervisor: &Arc<Supervisor>,
        parking: &Arc<Parking>,
        server: &User,
    ) -> Result<Arc<Self>> {
        let host = Host {
            supervisor: supervisor.clone(),
            server: server.clone(),
            limits,
            parking: parking.clone(),
            readiness_changed: Notify::new(),
        };
        let models = Self {
            folder: Folder(folder),
            host: Arc::new(host),
            entries: RwLock::default(),
            statistics: RwLock::default(),
            changing: Mutex::default(),
            runtime: Handle::current(),
        };
        let names = models.in_folder(Folder::names).await?;
        if let Some(path) = models.folder.0.as_ref().filter(|_| names.is_empty()) {
            tracing::warn!(
                "{} holds no folder from the hub, no NAME.onnx and no NAME/VERSION/model.onnx",
                path.display()
            );
        }
        for name in names {
            let problem = models.serve_what_loads(&name).await.err();
            let holds_back = problem.is_some() && !allows_failures;
            if holds_back {
                tracing::error!(
                    "the server stays unready until {} is loaded or unloaded; --allow-failed-models turns that off",
                    Quoted(&name)
                );
            }
            let mut entries = models.entries.write();
            let entry = entries.entry(name).or_default();
            entry.problem = problem;
            entry.holds_back = holds_back;
        }
        Ok(Arc::new(models))
    }

    /// A disk can be slow, and must hold up neither a connection nor the server's signals.
    async fn in_folder<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        tokio::task::spawn_blocking(move || read(&folder)).await.map_err(Error::internal)?
    }

    async fn versions_in_folder(&self, name: &str) -> Result<Versions> {
        let name = name.to_owned();
        self.in_folder(move |folder| folder.versions(&name)).await
    }

    /// Serves the versions that the policy wants, with lower ones in place of those that fail. Returns the first failure.
    async fn serve_what_loads(&self, name: &str) -> Result<()> {
        let (allowed, count) =
            self.versions_in_folder(name).await.and_then(|versions| versions.allowed()).map_err(noted)?;
        let mut outcome = Ok(());
        let mut loaded = Vec::new();
        for found in allowed {
            if loaded.len() == count {
                break;
            }
            match self.warm(found).await {
                Ok(served) => loaded.push(served),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        self.switch_over(name, loaded, &BTreeSet::new());
        outcome
    }

    /// Loads a model for an admin: the given version, or else those that its policy wants. The load goes on even if the
    /// caller leaves.
    pub async fn load(
        self: &Arc<Self>,
        caller: &User,
        name: String,
        version: Option<u64>,
    ) -> Result<ModelInfo> {
        check_admin(caller)?;
        let models = self.clone();
        let loading = self.runtime.spawn(async move {
            let _alone = models.changing.lock().await;
            let versions = models.versions_in_folder(&name).await?;
            let Some(version) = version else {
                return models.replace(&name, versions.wanted(), &BTreeSet::new()).await;
            };
            // A version that the policy wants joins the others that it wants. Any other is a rollback, and replaces them.
            let wanted = BTreeSet::from_iter(versions.wanted().iter().flatten().map(|found| found.version));
            let kept = if wanted.contains(&version) { wanted } else { BTreeSet::new() };
            models.replace(&name, Ok(vec![versions.find(version)?.clone()]), &kept).await
        });
        loading.await.map_err(Error::internal)?
    }

    /// Serves all of the new versions or, if one fails, changes nothing.
    async fn replace(
        &self,
        name: &str,
        new: Result<Vec<ModelVersion>>,
        kept: &BTreeSet<u64>,
    ) -> Result<ModelInfo> {
        self.entries.write().entry(name.to_owned()).or_default().is_loading = true;
        let loading = async {
            let mut loaded = Vec::new();
            for found in new.map_err(noted)? {
                loaded.push(self.warm(found).await?);
            }
            Ok(loaded)
        };
        let loaded = loading.await.inspect_err(|error: &Error| {
            let mut entries = self.entries.write();
            let entry = entries.entry(name.to_owned()).or_default();
            entry.is_loading = false;
            entry.problem = Some(error.clone());
        })?;
        Ok(self.switch_over(name, loaded, kept))
    }

    /// Reads a version, tries it, and warms it. It takes no requests yet.
    async fn warm(&self, found: ModelVersion) -> Result<Arc<Served>> {
        let title = found.title();
        let limits = self.host.limits;
        let loading = async {
            let read = tokio::task::spawn_blocking(move || reading::read(found, &limits)).await;
            let (model, exported) = read.map_err(Error::internal)??;
            if let Some(note) = model.note_on_ignored(&title) {
                tracing::warn!("{note}");
            }
            let model = batch_tokens::fit(model, &self.host).await?;
            let model = trial::try_out(model, exported, &self.host).await?;
            let statistics = self.statistics_of(&model);
            Served::start(model, statistics, &self.host).await
        };
        loading.await.map_err(|error| noted(error.within(&title)))
    }

    fn statistics_of(&self, Model { name, version, .. }: &Model) -> Arc<Statistics> {
        let new = || Arc::new(Statistics::new(name, *version));
        self.statistics.write().entry((name.clone(), *version)).or_insert_with(new).clone()
    }

    fn switch_over(&self, name: &str, loaded: Vec<Arc<Served>>, kept: &BTreeSet<u64>) -> ModelInfo {
        let mut entries = self.entries.write();
        let entry = entries.entry(name.to_owned()).or_default();
        let old = std::mem::take(entry);
        let staying = old.served.values().filter(|served| kept.contains(&served.model.version));
        entry.served = staying.chain(&loaded).map(|served| (served.model.version, served.clone())).collect();
        let info = entry.describe(name);
        drop(entries);
        drop(old);
        self.host.readiness_changed.notify_one();
        for served in loaded {
            let devices = served.describe().devices.join(", ");
            tracing::info!("serving version {} of {} on {devices}", served.model.version, Quoted(name));
        }
        info
    }

    /// Stops serving a model. Its memory is freed once the requests that it has taken are answered.
    pub async fn unload(&self, caller: &User, name: &str) -> Result<()> {
        check_admin(caller)?;
        let _alone = self.changing.lock().await;
        let removed = self.entries.write().remove(name);
        if removed.is_none() && !self.in_folder(Folder::names).await?.contains(name) {
            return Err(self.not_found(name));
        }
        self.host.readiness_changed.notify_one();
        tracing::info!(user = caller.name, "unloaded {}", Quoted(name));
        Ok(())
    }

    /// Finds a served model. An empty version means the highest that is served.
    pub fn find(&self, name: &str, version: &str) -> Result<Arc<Served>> {
        let entries = self.entries.read();
        let Some(served) = entries.get(name).map(|entry| &entry.served).filter(|served| !served.is_empty())
        else {
            drop(entries);
            return Err(self.not_found(name));
        };
        let found = match version {
            "" => served.values().next_back(),
            _ => version.parse().ok().and_then(|version| served.get(&version)),
        };
        let Some(found) = found else {
            let numbers = Vec::from_iter(served.keys().map(u64::to_string)).join(", ");
            let verb = if served.len() == 1 { "is" } else { "are" };
            refuse!(
                ModelNotFound,
                "version {} of {} is not served, but {numbers} {verb}; leave the version out",
                Quoted(version),
                Quoted(name)
            );
        };
        Ok(found.clone())
    }

    /// Finds the model for a text. Without a name, that is the only one which passes the test.
    pub fn find_for_text(
        &self,
        name: &str,
        version: Option<u64>,
        suits: fn(&TextModel) -> bool,
    ) -> Result<Arc<Served>> {
        let version = version.map(|version| version.to_string()).unwrap_or_default();
        match name {
            "" => self.find(&self.only_one(suits)?, &version),
            name => self.find(name, &version),
        }
    }

    fn only_one(&self, suits: fn(&TextModel) -> bool) -> Result<String> {
        let entries = self.entries.read();
        let latest = || entries.values().filter_map(|entry| entry.served.values().next_back());
        let mut found =
            Vec::from_iter(latest().filter(|served| served.model.text.as_deref().is_ok_and(suits)));
        // The only model of all can say best why it does not suit.
        if found.is_empty() && latest().count() == 1 {
            found.extend(latest());
        }
        match found[..] {
            [only] => Ok(only.model.name.clone()),
            [] => {
                refuse!(ModelNotFound, "no model that can do this is served; `telegpu model list` tells more")
            }
            _ => refuse!(
                InvalidRequest,
                "several models can do this; name one of {} as the model",
                quoted_list(found.iter().map(|served| served.model.name.as_str()))
            ),
        }
    }

    /// Gives a model's served versions, lowest first.
    pub fn versions_of(&self, name: &str) -> Vec<Arc<Served>> {
        self.entries.read().get(name).map(Entry::versions).unwrap_or_default()
    }

    fn not_found(&self, name: &str) -> Error {
        let entries = self.entries.read();
        let served =
            entries.iter().filter(|(_, entry)| !entry.served.is_empty()).map(|(name, _)| name.as_str());
        let why = match entries.get(name) {
            _ if self.folder.0.is_none() => "the server was started without --models".to_owned(),
            Some(Entry { is_loading: true, .. }) => "it is still loading".to_owned(),
            Some(Entry { problem: Some(problem), .. }) => format!("it failed to load: {problem}"),
            _ => format!("the server has {}; `telegpu model list` tells more", quoted_list(served)),
        };
        Reason::ModelNotFound.error(format!("the model {} is not served: {why}", Quoted(name)))
    }

    /// Lists the models that are served, are loading or have failed to load.
    pub fn known(&self) -> Vec<(ModelInfo, Vec<Arc<Served>>)> {
        self.entries.read().iter().map(|(name, entry)| (entry.describe(name), entry.versions())).collect()
    }

    /// Lists the known models, together with those that are in the folder but were never loaded.
    pub async fn list(&self) -> Vec<ModelInfo> {
        let names = self.in_folder(Folder::names).await;
        let in_folder = names.unwrap_or_default().into_iter().map(|name| Entry::default().describe(&name));
        let all = in_folder.chain(self.known().into_iter().map(|(info, _)| info));
        BTreeMap::from_iter(all.map(|info| (info.name.clone(), info))).into_values().collect()
    }

    /// Fails unless every served model is on a device, and none that failed at the start is still missing.
    pub fn check_ready(&self) -> Result<()> {
        for entry in self.entries.read().values() {
            if entry.holds_back {
                // Probes need no token, so this names no model.
                refuse!(ModelNotFound, "a model failed to load at the start; `telegpu model list` says why");
            }
            entry.served.values().try_for_each(|served| served.check_ready())?;
        }
        Ok(())
    }

    /// Waits until a model's readiness may have changed. Only one task may wait here, and it must watch the
    /// devices too, to hear of a lost worker.
    pub async fn changed(&self) {
        self.host.readiness_changed.notified().await;
    }
}

impl Entry {
    fn versions(&self) -> Vec<Arc<Served>> {
        self.served.values().cloned().collect()
    }

    fn describe(&self, name: &str) -> ModelInfo {
        let info = self.served.values().next_back().map(|served| served.describe()).unwrap_or_default();
        let state = match self {
            _ if !info.devices.is_empty() => ModelState::Ready,
            _ if self.is_loading || !self.served.is_empty() => ModelState::Loading,
            Self { problem: Some(_), .. } => ModelState::Failed,
            _ => ModelState::Unloaded,
        };
        let versions = self.served.keys().copied().collect();
        let problem = self.problem.as_ref().map(Error::to_string).unwrap_or_default();
        ModelInfo { name: name.to_owned(), state: state.into(), problem, versions, ..info }
    }
}

fn check_admin(caller: &User) -> Result<()> {
    caller.check_admin("load or unload a model")
}

fn noted(error: Error) -> Error {
    tracing::error!("cannot load a model: {}", printable(error.message()));
    error
}
