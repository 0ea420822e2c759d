//! Loads and unloads models, and finds them by name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use telegpu_graph::{Error, Quoted, Reason, Result, printable, quoted_list, refuse};
use telegpu_proto::v1::{ModelInfo, ModelState};
use telegpu_runtime::settings::Limits;
use telegpu_runtime::supervisor::Supervisor;
use telegpu_runtime::users::User;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Notify};

use crate::folder::{Folder, ModelVersion};
use crate::host::Host;
use crate::model::Model;
use crate::{Served, trial};

pub struct Models {
    folder: Folder,
    host: Arc<Host>,
    entries: RwLock<BTreeMap<String, Entry>>,
    /// Loads and unloads follow one another, which also bounds the memory that they take.
    changing: Mutex<()>,
    /// The runtime on which loads run, so that they hold up no connection's thread.
    runtime: Handle,
}

#[derive(Default)]
struct Entry {
    served: Option<Arc<Served>>,
    is_loading: bool,
    /// Why the latest load failed.
    problem: Option<Error>,
}

impl Models {
    /// Serves the highest version of each model that loads.
    pub async fn start(
        folder: Option<PathBuf>,
        limits: Limits,
        supervisor: &Arc<Supervisor>,
        server: &User,
    ) -> Result<Arc<Self>> {
        let host = Host {
            supervisor: supervisor.clone(),
            server: server.clone(),
            limits,
            readiness_changed: Notify::new(),
        };
        let models = Self {
            folder: Folder(folder),
            host: Arc::new(host),
            entries: RwLock::default(),
            changing: Mutex::default(),
            runtime: Handle::current(),
        };
        let names = models.folder.names()?;
        if let Some(path) = models.folder.0.as_ref().filter(|_| names.is_empty()) {
            tracing::warn!("{} holds no NAME.onnx and no NAME/VERSION/model.onnx", path.display());
        }
        for name in names {
            let problem = match models.folder.versions(&name) {
                Ok(versions) => models.serve_highest_working(versions).await,
                Err(error) => Some(noted(error)),
            };
            models.entries.write().entry(name).or_default().problem = problem;
        }
        Ok(Arc::new(models))
    }

    /// Serves the highest version that loads. Returns the error of the highest version, if that one failed.
    async fn serve_highest_working(&self, versions: Vec<ModelVersion>) -> Option<Error> {
        let mut problem = None;
        for found in versions.into_iter().rev() {
            let Err(error) = self.serve(found).await else { break };
            problem.get_or_insert(error);
        }
        problem
    }

    /// Loads a version of a model for an admin. The load goes on even if the caller leaves.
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
            models.serve(models.folder.find(&name, version)?).await
        });
        loading.await.map_err(Error::internal)?
    }

    async fn serve(&self, found: ModelVersion) -> Result<ModelInfo> {
        let name = found.name.clone();
        let version = found.version;
        let limits = self.host.limits;
        self.entries.write().entry(name.clone()).or_default().is_loading = true;
        let loading = async {
            let read = tokio::task::spawn_blocking(move || Model::read(found, &limits)).await;
            let (model, exported) = read.map_err(Error::internal)??;
            let model = trial::try_out(model, exported, &self.host).await?;
            Served::start(model, &self.host).await
        };
        let loaded = loading
            .await
            .map_err(|error| noted(error.within(format_args!("version {version} of {}", Quoted(&name)))));
        let mut entries = self.entries.write();
        let entry = entries.entry(name.clone()).or_default();
        entry.is_loading = false;
        entry.problem = loaded.as_ref().err().cloned();
        let old = entry.served.replace(loaded?);
        let info = entry.describe(&name);
        drop(entries);
        drop(old);
        self.host.readiness_changed.notify_one();
        tracing::info!("serving version {version} of {} on {}", Quoted(&name), info.devices.join(", "));
        Ok(info)
    }

    /// Stops serving a model. Its memory is freed once the requests that it has taken are answered.
    pub async fn unload(&self, caller: &User, name: &str) -> Result<()> {
        check_admin(caller)?;
        let _alone = self.changing.lock().await;
        let removed = self.entries.write().remove(name);
        if removed.is_none() && !self.folder.names()?.contains(name) {
            return Err(self.not_found(name));
        }
        self.host.readiness_changed.notify_one();
        tracing::info!(user = caller.name, "unloaded {}", Quoted(name));
        Ok(())
    }

    /// Finds a served model. An empty version means whichever one is served.
    pub fn find(&self, name: &str, version: &str) -> Result<Arc<Served>> {
        let served = self.entries.read().get(name).and_then(|entry| entry.served.clone());
        let served = served.ok_or_else(|| self.not_found(name))?;
        if !version.is_empty() && version.parse() != Ok(served.model.version) {
            refuse!(
                ModelNotFound,
                "version {} of {} is not served, but {} is; leave the version out",
                Quoted(version),
                Quoted(name),
                served.model.version
            );
        }
        Ok(served)
    }

    fn not_found(&self, name: &str) -> Error {
        let entries = self.entries.read();
        let served =
            entries.iter().filter(|(_, entry)| entry.served.is_some()).map(|(name, _)| name.as_str());
        let why = match entries.get(name) {
            _ if self.folder.0.is_none() => "the server was started without --models".to_owned(),
            Some(Entry { is_loading: true, .. }) => "it is still loading".to_owned(),
            Some(Entry { problem: Some(problem), .. }) => format!("it failed to load: {problem}"),
            _ => format!("the server has {}; `telegpu model list` tells more", quoted_list(served)),
        };
        Reason::ModelNotFound.error(format!("the model {} is not served: {why}", Quoted(name)))
    }

    /// Lists the models that are served, are loading or have failed to load.
    pub fn known(&self) -> Vec<(ModelInfo, Option<Arc<Served>>)> {
        self.entries.read().iter().map(|(name, entry)| (entry.describe(name), entry.served.clone())).collect()
    }

    /// Lists the known models, together with those that are in the folder but were never loaded.
    pub async fn list(self: &Arc<Self>) -> Vec<ModelInfo> {
        // A disk can be slow, and must not hold up the connection's thread.
        let models = self.clone();
        let names = tokio::task::spawn_blocking(move || models.folder.names().unwrap_or_default()).await;
        let in_folder = names.unwrap_or_default().into_iter().map(|name| Entry::default().describe(&name));
        let all = in_folder.chain(self.known().into_iter().map(|(info, _)| info));
        BTreeMap::from_iter(all.map(|info| (info.name.clone(), info))).into_values().collect()
    }

    /// Fails unless every served model is on a device.
    pub fn check_ready(&self) -> Result<()> {
        self.entries
            .read()
            .values()
            .flat_map(|entry| &entry.served)
            .try_for_each(|served| served.check_ready())
    }

    /// Waits until a model's readiness may have changed. Only one task may wait here, and it must watch the
    /// devices too, to hear of a lost worker.
    pub async fn changed(&self) {
        self.host.readiness_changed.notified().await;
    }
}

impl Entry {
    fn describe(&self, name: &str) -> ModelInfo {
        let info = self.served.as_deref().map(Served::describe).unwrap_or_default();
        let state = match self {
            _ if !info.devices.is_empty() => ModelState::Ready,
            Self { served: Some(_), .. } | Self { is_loading: true, .. } => ModelState::Loading,
            Self { problem: Some(_), .. } => ModelState::Failed,
            _ => ModelState::Unloaded,
        };
        let problem = self.problem.as_ref().map(Error::to_string).unwrap_or_default();
        ModelInfo { name: name.to_owned(), state: state.into(), problem, ..info }
    }
}

fn check_admin(caller: &User) -> Result<()> {
    caller.check_admin("load or unload a model")
}

fn noted(error: Error) -> Error {
    tracing::error!("cannot load a model: {}", printable(error.message()));
    error
}
