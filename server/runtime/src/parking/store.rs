//! Finds a place for tensors in host memory or on disk, and copies them there.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_ipc::cores;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::parked::{BlankPiece, Extent, InMemory, Parked, pieces};
use crate::scheduler::{DeviceTensor, chunks};
use crate::settings::CHUNK_BYTES;
use crate::state::{StateFolder, TensorWriter};
use crate::users::{Allowance, Share, User};

/// One thread fills new pages at a twentieth of the bus's speed.
const MEMORY_THREADS: usize = 12;
const DISK_THREADS: usize = 8;
/// Parking leaves this much of the machine's memory available, whatever its budget.
const SPARE_HOST_BYTES: u64 = 512 << 20;
/// Each tensor starts on a block of its own, so that its space can be given back.
const BLOCK_BYTES: u64 = 4096;

pub struct Store {
    pub budget: Arc<Allowance>,
    pub folder: Option<Arc<StateFolder>>,
    /// All moves share these, piece by piece. The disk has its own, so that it does not hold up the quick ones.
    memory_threads: Arc<Semaphore>,
    disk_threads: Arc<Semaphore>,
}

/// A tensor to put away.
#[derive(Clone)]
pub enum Source {
    Device(Arc<DeviceTensor>),
    Parked(Arc<Parked>, u64),
}

/// A tensor's new place, or the error that it holds in place of values.
pub type Stored = Result<Arc<Parked>>;

impl Source {
    fn bytes(&self) -> u64 {
        match self {
            Source::Device(tensor) => tensor.spec.bytes(),
            Source::Parked(_, bytes) => *bytes,
        }
    }

    fn read(&self, piece: Range<u64>, take: &mut dyn FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let tensor = match self {
            Source::Device(tensor) => tensor,
            Source::Parked(parked, _) => return parked.read(piece, take),
        };
        let mut buffer = vec![0; CHUNK_BYTES.min(piece.end - piece.start) as usize];
        chunks(piece).try_for_each(|(offset, length)| {
            tensor.read_blocking(offset, &mut buffer[..length])?;
            take(offset, &buffer[..length])
        })
    }
}

impl Store {
    pub fn new(budget_bytes: u64, folder: Option<Arc<StateFolder>>) -> Arc<Self> {
        let budget = Arc::<Allowance>::default();
        budget.set_limit(budget_bytes);
        // Some cores are left to the worker and the connections.
        let threads = (cores() * 3 / 4).clamp(2, MEMORY_THREADS);
        let memory_threads = Arc::new(Semaphore::new(threads));
        Arc::new(Self {
            budget,
            folder,
            memory_threads,
            disk_threads: Arc::new(Semaphore::new(DISK_THREADS)),
        })
    }

    /// Returns the most that could ever be parked.
    pub fn capacity(&self) -> u64 {
        if self.folder.is_some() { u64::MAX } else { self.budget.limit() }
    }

    /// Copies the first of the tensors to host memory, as many as there is room for. It fails if that is none.
    pub async fn to_memory(&self, user: &User, tensors: &[Arc<DeviceTensor>]) -> Result<Vec<Stored>> {
        let sizes = Vec::from_iter(tensors.iter().map(|tensor| tensor.spec.bytes()));
        let shares = self.shares_of_budget(&sizes)?;
        let sizes = &sizes[..shares.len()];
        let mut blanks = self.blank_pieces(sizes).await?.into_iter();
        let copy = |index: usize, range: Range<u64>| {
            let tensor = tensors[index].clone();
            let blank = blanks.next();
            move || {
                let blank = blank.ok_or_else(|| Error::internal("a piece has no memory"))?;
                blank.fill(|bytes| read_piece(&tensor, range, bytes))
            }
        };
        let copied = by_pieces(&self.memory_threads, sizes, copy).await?;
        metrics::counter!("telegpu_parked_bytes_total", "place" => "memory").increment(sizes.iter().sum());
        let stored = copied.into_iter().zip(shares).map(|(pieces, share)| {
            let of_user = user.quotas.parked_host_bytes.count(share.amount());
            Ok(Arc::new(Parked::Memory(InMemory { pieces: pieces?, shares: [share, of_user] })))
        });
        Ok(stored.collect())
    }

    /// Maps the memory for all pieces before any is filled, since each new mapping stalls the threads that fault in pages.
    async fn blank_pieces(&self, sizes: &[u64]) -> Result<Vec<BlankPiece>> {
        let ranges = Vec::from_iter(sizes.iter().flat_map(|&bytes| pieces(bytes)));
        let blank =
            |range: Range<u64>| BlankPiece::new((range.end - range.start) as usize).map_err(no_host_memory);
        on_a_thread(&self.memory_threads, move || ranges.into_iter().map(blank).collect()).await
    }

    fn shares_of_budget(&self, sizes: &[u64]) -> Result<Vec<Share>> {
        let total: u64 = sizes.iter().sum();
        let available = available_host_bytes().saturating_sub(SPARE_HOST_BYTES);
        let left = self.budget.limit().saturating_sub(self.budget.used());
        let whole = if total <= available { self.budget.try_take(total) } else { None };
        let Some(mut all) = whole.or_else(|| self.budget.try_take(left.min(available).min(total))) else {
            return Err(self.budget_is_used_up());
        };
        let shares = Vec::from_iter(sizes.iter().map_while(|&bytes| all.split_off(bytes)));
        match shares.is_empty() {
            true if available < left => Err(no_host_memory(format_args!("{} is available", Size(available)))),
            true => Err(self.budget_is_used_up()),
            false => Ok(shares),
        }
    }

    pub fn budget_is_used_up(&self) -> Error {
        let used = Size(self.budget.used());
        let limit = Size(self.budget.limit());
        Reason::QuotaExceeded
            .error(format!("parked tensors take {used} of {limit} of host memory (--park-memory)"))
    }

    /// Copies all of the tensors to one new file of the lease with this key, and syncs it.
    pub async fn to_disk(&self, user: &User, key: &str, sources: &[Source]) -> Result<Vec<Stored>> {
        let Some(folder) = self.folder.clone() else {
            refuse!(QuotaExceeded, "the server has no state folder (--state)")
        };
        let sizes = Vec::from_iter(sources.iter().map(Source::bytes));
        let total = sizes.iter().sum();
        let quota = &user.quotas.disk_bytes;
        let Some(mut share) = quota.try_take(total) else {
            refuse!(
                QuotaExceeded,
                "{} more would pass their user's disk quota of {} (--max-user-disk)",
                Size(total),
                Size(quota.limit())
            );
        };
        let mut offsets = Vec::new();
        let mut end = 0_u64;
        for bytes in &sizes {
            offsets.push(end.next_multiple_of(BLOCK_BYTES));
            end = end.next_multiple_of(BLOCK_BYTES) + bytes;
        }
        let key = key.to_owned();
        let writer = Arc::new(self.on_disk(move || folder.create_tensor_file(&key, end)).await?);
        let copy = |index: usize, range: Range<u64>| {
            let source = sources[index].clone();
            let writer = writer.clone();
            let start = offsets[index];
            move || write_piece(&writer, start, &source, range)
        };
        let copied = by_pieces(&self.disk_threads, &sizes, copy).await?;
        let file = self.on_disk(move || writer.finish()).await?;
        metrics::counter!("telegpu_parked_bytes_total", "place" => "disk").increment(total);
        let mut stored = Vec::new();
        for ((checksums, offset), length) in copied.into_iter().zip(offsets).zip(sizes) {
            let share = share.split_off(length).ok_or_else(|| Error::internal("a share was too small"))?;
            let extent = |checksums| Extent { file: file.clone(), offset, length, checksums, share };
            stored.push(checksums.map(extent).map(Parked::Disk).map(Arc::new));
        }
        Ok(stored)
    }

    /// Runs blocking work in the state folder.
    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        on_a_thread(&self.disk_threads, work).await
    }

    pub fn threads_for(&self, parked: &Parked) -> &Arc<Semaphore> {
        if let Parked::Disk(_) = parked { &self.disk_threads } else { &self.memory_threads }
    }
}

fn read_piece(tensor: &DeviceTensor, range: Range<u64>, bytes: &mut [u8]) -> Result<()> {
    let start = range.start;
    chunks(range).try_for_each(|(offset, length)| {
        tensor.read_blocking(offset, &mut bytes[(offset - start) as usize..][..length])
    })
}

fn write_piece(writer: &TensorWriter, start: u64, source: &Source, range: Range<u64>) -> Result<u32> {
    let mut checksum = crc32fast::Hasher::new();
    let bytes = range.end - range.start;
    source.read(range, &mut |offset, chunk| {
        checksum.update(chunk);
        writer.write(start + offset, chunk)
    })?;
    writer.note_written(bytes)?;
    Ok(checksum.finalize())
}

/// Does the work for each piece of each tensor, side by side. A tensor that holds an error gives that error, and any
/// other failure stops them all.
async fn by_pieces<T, F>(
    threads: &Arc<Semaphore>,
    sizes: &[u64],
    mut work_for: impl FnMut(usize, Range<u64>) -> F,
) -> Result<Vec<Result<Vec<T>>>>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let all =
        sizes.iter().enumerate().flat_map(|(index, &bytes)| pieces(bytes).map(move |range| (index, range)));
    let tasks = all.map(|(index, range)| {
        let work = work_for(index, range);
        async move { (index, on_a_thread(threads, work).await) }
    });
    let mut done = stream::iter(Vec::from_iter(tasks)).buffered(2 * MEMORY_THREADS);
    let mut tensors = Vec::from_iter(sizes.iter().map(|_| Ok(Vec::new())));
    while let Some((index, outcome)) = done.next().await {
        match (outcome, &mut tensors[index]) {
            (Ok(piece), Ok(pieces)) => pieces.push(piece),
            (Ok(_), Err(_)) => {}
            (Err(cause), tensor) if cause.is_inherited() => *tensor = Err(cause),
            (Err(cause), _) => return Err(cause),
        }
    }
    Ok(tensors)
}

pub async fn on_a_thread<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let permit = threads.clone().acquire_owned().await.map_err(Error::internal)?;
    let run = move || {
        let _permit = permit;
        work()
    };
    spawn_blocking(run).await.map_err(Error::internal)?
}

fn no_host_memory(cause: impl std::fmt::Display) -> Error {
    Reason::QuotaExceeded.error(format!("the server's machine is short of memory ({cause})"))
}

/// Other programs may have taken what the budget would allow, and the system would then kill the server.
fn available_host_bytes() -> u64 {
    let table = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let row = table.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    row.and_then(|kibibytes| kibibytes.trim().parse().ok()).map_or(u64::MAX, |kibibytes: u64| kibibytes << 10)
}
