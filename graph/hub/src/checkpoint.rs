//! Finds the tensors in a folder's safetensors files, and reads only their headers.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use telegpu_graph::{DType, Quoted, Reason, Result, TensorSpec, refuse};

use crate::files::{LFS_POINTER, below, exists, not_downloaded, open, read_json, unreadable};
use crate::weight::{OpenFile, StoredTensor};

const WHOLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const PICKLE_ADVICE: &str = ". Its pytorch_model.bin is never read, since a pickle can run code; save the model again with Transformers";
/// This is the format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

struct Entry {
    file: Arc<OpenFile>,
    data_start: u64,
    info: TensorInfo,
}

#[derive(Default)]
pub struct Checkpoint(HashMap<String, Entry>);

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let shards = if exists(&folder.join(WHOLE_FILE)) {
            BTreeSet::from([WHOLE_FILE.to_owned()])
        } else if exists(&folder.join(INDEX_FILE)) {
            read_json::<Index>(&folder.join(INDEX_FILE))?.weight_map.into_values().collect()
        } else {
            refuse!(
                Unsupported,
                "{} has no {WHOLE_FILE}{}",
                folder.display(),
                if exists(&folder.join("pytorch_model.bin")) { PICKLE_ADVICE } else { "" }
            );
        };
        let mut checkpoint = Self::default();
        for shard in shards {
            checkpoint.add_file(&below(folder, &shard)?)?;
        }
        Ok(checkpoint)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Reason::InvalidRequest
                .error(format!("{} is damaged ({cause}); download it again", path.display()))
        };
        let mut file = open(path)?;
        let mut start = [0; 8];
        file.read_exact(&mut start).map_err(|error| damaged(&error))?;
        if LFS_POINTER.as_bytes().starts_with(&start) {
            return Err(not_downloaded(path));
        }
        let header_bytes = u64::from_le_bytes(start);
        if header_bytes > MAX_HEADER_BYTES {
            return Err(damaged(&"it has no header of safetensors"));
        }
        let mut header = Vec::new();
        (&file).take(header_bytes).read_to_end(&mut header).map_err(|error| unreadable(path, error))?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(&error))?;
        let file = Arc::new(OpenFile::new(path, file)?);
        let data_start = start.len() as u64 + header_bytes;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        if file.bytes() != expected {
            return Err(damaged(&format!("it has {} bytes, and should have {expected}", file.bytes())));
        }
        for (name, info) in metadata.tensors() {
            // The first checkpoints of BERT have TensorFlow's names for these two.
            let name = name
                .replace("LayerNorm.gamma", "LayerNorm.weight")
                .replace("LayerNorm.beta", "LayerNorm.bias");
            self.0.insert(name, Entry { file: file.clone(), data_start, info: info.clone() });
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<StoredTensor> {
        let Some(Entry { file, data_start, info }) = self.0.get(name) else {
            refuse!(
                InvalidRequest,
                "the weights lack {}, which the model's config calls for; download the whole folder again",
                Quoted(name)
            );
        };
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => refuse!(
                Unsupported,
                "the weight {} is {other}; save the model in float32, float16 or bfloat16",
                Quoted(name)
            ),
        };
        let spec = TensorSpec::new(dtype, &info.shape[..])?;
        Ok(StoredTensor { spec, file: file.clone(), offset: data_start + info.data_offsets.0 as u64 })
    }
}
