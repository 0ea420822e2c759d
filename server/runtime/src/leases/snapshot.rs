//! All that a lease holds, in a form that needs no worker, and its conversion to a record in the state folder.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use telegpu_graph::{Error, GraphDef, Result, Size, TensorSpec};
use telegpu_proto::command::Handle;
use telegpu_proto::v1::{DataType, ExecuteResponse};

use super::terms::Terms;
use crate::parking::parked::{Extent, Parked, pieces};
use crate::state::record::{FailureRecord, GraphRecord, Record, TensorRecord};
use crate::state::{Found, NamedFiles};
use crate::users::User;

#[derive(Clone)]
pub struct Snapshot {
    pub terms: Terms,
    pub used: SystemTime,
    /// When the lease lapsed, or will unless its client is back.
    pub lapses: SystemTime,
    pub stream: StreamState,
    pub contents: Contents,
}

/// What makes a command that is sent again get its reply, and not run twice.
#[derive(Clone)]
pub struct StreamState {
    pub taken: u64,
    pub acknowledged: u64,
    pub replies: Vec<ExecuteResponse>,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub tensors: Vec<SavedTensor>,
    pub graphs: Vec<SavedGraph>,
    pub failed_tensors: Vec<(Handle, Arc<Error>)>,
    pub failed_graphs: Vec<(Handle, Arc<Error>)>,
}

#[derive(Clone)]
pub struct SavedTensor {
    pub handle: Handle,
    pub spec: TensorSpec,
    pub values: Arc<Parked>,
}

#[derive(Clone)]
pub struct SavedGraph {
    pub handle: Handle,
    pub definition: Arc<GraphDef>,
    pub bindings: HashMap<String, Handle>,
    pub nodes: u64,
}

/// Describes what a lease held, for its final error.
pub fn summary(tensors: usize, bytes: u64, graphs: usize) -> String {
    let counted = |count: usize, kind| format!("{count} {kind}{}", if count == 1 { "" } else { "s" });
    format!("{} ({}) and {}", counted(tensors, "tensor"), Size(bytes), counted(graphs, "graph"))
}

impl Contents {
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.spec.bytes()).sum()
    }

    pub fn handles(&self) -> usize {
        self.tensors.len() + self.graphs.len() + self.failed_tensors.len() + self.failed_graphs.len()
    }

    /// Says whether a record names the tensors' files. If one does, dropping the tensors leaves the files whole.
    pub fn set_recorded(&self, is_recorded: bool) {
        for tensor in &self.tensors {
            if let Parked::Disk(extent) = &*tensor.values {
                extent.file.set_recorded(is_recorded);
            }
        }
    }
}

impl Snapshot {
    /// Every tensor must be on disk.
    pub fn to_record(&self, user: &User) -> Result<Record> {
        let Self { terms, used, lapses, stream, contents } = self;
        let tensor = |SavedTensor { handle, spec, values }: &SavedTensor| match &**values {
            Parked::Disk(extent) => Ok(TensorRecord {
                handle: handle.get(),
                dtype: DataType::from(spec.dtype()).into(),
                shape: spec.shape().to_vec(),
                file: extent.file.name(),
                offset: extent.offset,
                checksums: extent.checksums.clone(),
            }),
            Parked::Memory(_) => Err(Error::internal("a tensor to record is not on disk")),
        };
        let graph = |graph: &SavedGraph| GraphRecord {
            handle: graph.handle.get(),
            graph: (&*graph.definition).into(),
            bindings: graph.bindings.iter().map(|(name, handle)| (name.clone(), handle.get())).collect(),
            nodes: graph.nodes,
        };
        Ok(Record {
            lease_id: terms.id.clone(),
            number: terms.number,
            user_name: user.name.clone(),
            user_id: user.id(),
            device: terms.device.clone(),
            request: terms.request.clone(),
            opened_ms: milliseconds(terms.opened),
            used_ms: milliseconds(*used),
            lapses_ms: milliseconds(*lapses),
            taken: stream.taken,
            acknowledged: stream.acknowledged,
            replies: stream.replies.clone(),
            tensors: contents.tensors.iter().map(tensor).collect::<Result<_>>()?,
            graphs: contents.graphs.iter().map(graph).collect(),
            failed_tensors: failure_records(&contents.failed_tensors),
            failed_graphs: failure_records(&contents.failed_graphs),
        })
    }

    /// `files` has each file that the record names, with its length.
    pub fn from_record(
        record: Record,
        files: &NamedFiles,
        (found, path): (&Found, &Path),
        user: &User,
    ) -> Result<Self> {
        let invalid = |error: Error| found.damaged(path, None, error);
        let tensor = |TensorRecord { handle, dtype, shape, file: name, offset, checksums }| {
            let spec = telegpu_proto::dtype(dtype)
                .and_then(|dtype| TensorSpec::new(dtype, shape))
                .map_err(invalid)?;
            let (file, file_length) = &files[&name];
            let length = spec.bytes();
            if offset.saturating_add(length) > *file_length || pieces(length).count() != checksums.len() {
                return Err(found.damaged(path, Some(&name), "it is cut short"));
            }
            let share = user.quotas.disk_bytes.count(length);
            let values =
                Arc::new(Parked::Disk(Extent { file: file.clone(), offset, length, checksums, share }));
            Ok(SavedTensor { handle: telegpu_proto::handle(handle).map_err(invalid)?, spec, values })
        };
        let graph = |GraphRecord { handle, graph, bindings, nodes }| {
            let bindings =
                bindings.into_iter().map(|(name, handle)| Ok((name, telegpu_proto::handle(handle)?)));
            Ok(SavedGraph {
                handle: telegpu_proto::handle(handle)?,
                definition: Arc::new(graph.try_into()?),
                bindings: bindings.collect::<Result<_>>()?,
                nodes,
            })
        };
        let contents = Contents {
            tensors: record.tensors.into_iter().map(tensor).collect::<Result<_>>()?,
            graphs: record.graphs.into_iter().map(graph).collect::<Result<_>>().map_err(invalid)?,
            failed_tensors: failures(record.failed_tensors).map_err(invalid)?,
            failed_graphs: failures(record.failed_graphs).map_err(invalid)?,
        };
        let time = |milliseconds| UNIX_EPOCH + Duration::from_millis(milliseconds);
        let terms = Terms {
            id: record.lease_id,
            number: record.number,
            device: record.device,
            request: record.request,
            opened: time(record.opened_ms),
        };
        let stream =
            StreamState { taken: record.taken, acknowledged: record.acknowledged, replies: record.replies };
        Ok(Self { terms, used: time(record.used_ms), lapses: time(record.lapses_ms), stream, contents })
    }
}

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// One failed launch can leave its error in thousands of handles, so each cause is written once.
fn failure_records(failures: &[(Handle, Arc<Error>)]) -> Vec<FailureRecord> {
    let mut records = HashMap::new();
    for (handle, cause) in failures {
        let new = || FailureRecord { handles: Vec::new(), cause: (**cause).clone().into() };
        records.entry((cause.reason(), cause.message())).or_insert_with(new).handles.push(handle.get());
    }
    records.into_values().collect()
}

fn failures(records: Vec<FailureRecord>) -> Result<Vec<(Handle, Arc<Error>)>> {
    let mut failures = Vec::new();
    for FailureRecord { handles, cause } in records {
        let cause = Arc::new(Error::from(cause));
        for handle in handles {
            failures.push((telegpu_proto::handle(handle)?, cause.clone()));
        }
    }
    Ok(failures)
}
