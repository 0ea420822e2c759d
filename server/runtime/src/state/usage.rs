//! Adds up what each user has used in each hour, in SQLite.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, params};
use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::v1::UsageTotal;
use tokio::task::spawn_blocking;

use super::folder::StateFolder;
use crate::users::User;

const HOUR_SECONDS: u64 = 3600;
/// A reply has at most this many totals, which keeps it below the 4 MiB that gRPC's clients take.
const MAX_TOTALS: usize = 25_000;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS usage (
        hour INTEGER NOT NULL,
        user TEXT NOT NULL,
        device_seconds REAL NOT NULL,
        memory_byte_seconds REAL NOT NULL,
        parked_byte_seconds REAL NOT NULL,
        PRIMARY KEY (hour, user)
    ) WITHOUT ROWID";
const ADD: &str = "
    INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET
        device_seconds = device_seconds + ?3,
        memory_byte_seconds = memory_byte_seconds + ?4,
        parked_byte_seconds = parked_byte_seconds + ?5";
const TOTALS: &str = "
    SELECT user, CASE WHEN ?3 THEN hour END AS start, sum(device_seconds), sum(memory_byte_seconds), sum(parked_byte_seconds)
    FROM usage WHERE hour >= ?1 AND hour < ?5 AND (?2 IS NULL OR user = ?2)
    GROUP BY user, start ORDER BY user, start LIMIT ?4";

/// Device seconds, and byte-seconds on the device and parked.
type Amounts = [f64; 3];

pub struct UsageHistory {
    pub outlives_restarts: bool,
    /// Tasks queue for this before they take a thread.
    database: Arc<tokio::sync::Mutex<Connection>>,
    counts: Mutex<Counts>,
}

struct Counts {
    sampled: Instant,
    /// Each user's device time at the latest sample.
    billed: HashMap<User, Duration>,
    /// What the database does not have yet, by hour and user.
    unwritten: BTreeMap<(i64, String), Amounts>,
    is_failing: bool,
}

impl UsageHistory {
    /// Without a folder, the history is kept in memory.
    pub fn open(folder: Option<&StateFolder>) -> anyhow::Result<Arc<Self>> {
        let database = match folder {
            Some(folder) => open_file(folder)?,
            None => prepared(Connection::open_in_memory())?,
        };
        let counts = Counts {
            sampled: Instant::now(),
            billed: HashMap::new(),
            unwritten: BTreeMap::new(),
            is_failing: false,
        };
        let database = Arc::new(database.into());
        Ok(Arc::new(Self { outlives_restarts: folder.is_some(), database, counts: counts.into() }))
    }

    /// Counts what these users, and any who have been removed since, have used since the last sample.
    pub fn sample(&self, users: Vec<User>) {
        let Counts { sampled, billed, unwritten, .. } = &mut *self.counts.lock();
        let seconds = std::mem::replace(sampled, Instant::now()).elapsed().as_secs_f64();
        let hour = hour_of(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        for user in users {
            billed.entry(user).or_default();
        }
        for (user, before) in billed.iter_mut() {
            let now = user.device_time();
            let device_time = now - std::mem::replace(before, now);
            let amounts = [
                device_time.as_secs_f64(),
                user.device_memory() as f64 * seconds,
                user.parked_bytes() as f64 * seconds,
            ];
            if amounts != [0.0; 3] {
                add(unwritten.entry((hour, user.name.clone())).or_default(), amounts);
            }
        }
        billed.retain(|user, _| !user.removed.is_cancelled());
    }

    /// Writes what has been counted. If that fails, it is kept for the next time.
    pub async fn write(self: &Arc<Self>) -> Result<()> {
        self.with_database(|history, database| history.write_to(database)).await
    }

    /// Returns the totals of one user or of all. The period is in seconds since 1970, and both ends are rounded down to an hour.
    pub async fn totals(
        self: &Arc<Self>,
        period: Range<u64>,
        user: Option<String>,
        by_hour: bool,
    ) -> Result<Vec<UsageTotal>> {
        let query = move |history: &Self, database: &mut Connection| {
            history.write_to(database)?;
            let mut statement = database.prepare(TOTALS)?;
            let rows = statement.query_map(
                params![hour_of(period.start), user, by_hour, MAX_TOTALS as i64 + 1, hour_of(period.end)],
                |row| {
                    Ok(UsageTotal {
                        name: row.get(0)?,
                        hour_start_seconds: row.get::<_, Option<i64>>(1)?.map(|hour| hour as u64),
                        device_seconds: row.get(2)?,
                        memory_byte_seconds: row.get(3)?,
                        parked_byte_seconds: row.get(4)?,
                    })
                },
            );
            rows?.collect::<rusqlite::Result<Vec<_>>>()
        };
        let totals = self.with_database(query).await?;
        if totals.len() > MAX_TOTALS {
            let problem = format!("that would be more than {MAX_TOTALS} totals; ask for a shorter period");
            return Err(Reason::LimitExceeded.error(problem));
        }
        Ok(totals)
    }

    async fn with_database<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut database = self.database.clone().lock_owned().await;
        let history = self.clone();
        let outcome = spawn_blocking(move || work(&history, &mut database)).await.map_err(Error::internal)?;
        let was_failing = std::mem::replace(&mut self.counts.lock().is_failing, outcome.is_err());
        outcome.map_err(|error| {
            if !was_failing {
                tracing::error!("usage.sqlite in the state folder cannot be used: {error}");
            }
            Reason::DeviceUnavailable
                .error(format!("the server cannot use its usage.sqlite ({error}); tell its admin"))
        })
    }

    fn write_to(&self, database: &mut Connection) -> rusqlite::Result<()> {
        let rows = std::mem::take(&mut self.counts.lock().unwritten);
        let write = |database: &mut Connection| {
            let transaction = database.transaction()?;
            for ((hour, user), [device, memory, parked]) in &rows {
                transaction.execute(ADD, params![hour, user, device, memory, parked])?;
            }
            transaction.commit()
        };
        write(database).inspect_err(|_| {
            let unwritten = &mut self.counts.lock().unwritten;
            rows.iter().for_each(|(key, amounts)| add(unwritten.entry(key.clone()).or_default(), *amounts));
        })
    }
}

/// A damaged database is set aside, since it must not keep the leases beside it from being served.
fn open_file(folder: &StateFolder) -> anyhow::Result<Connection> {
    let path = folder.usage_file().context("cannot open usage.sqlite in the state folder")?;
    let opened = prepared(Connection::open(&path));
    let code = opened.as_ref().err().and_then(rusqlite::Error::sqlite_error_code);
    if !matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) {
        return opened.with_context(|| format!("cannot open {}", path.display()));
    }
    let aside =
        path.with_extension(format!("damaged-{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs()));
    std::fs::rename(&path, &aside)?;
    tracing::error!(
        "{} is damaged, so it is now {}, and the history starts again",
        path.display(),
        aside.display()
    );
    Ok(prepared(Connection::open(folder.usage_file()?))?)
}

fn prepared(opened: rusqlite::Result<Connection>) -> rusqlite::Result<Connection> {
    let database = opened?;
    database.execute_batch(SCHEMA)?;
    // This reads every page, so that damage shows now.
    database.query_row("SELECT sum(device_seconds) FROM usage", [], |_| Ok(()))?;
    Ok(database)
}

fn hour_of(seconds: u64) -> i64 {
    (seconds / HOUR_SECONDS * HOUR_SECONDS).try_into().unwrap_or(i64::MAX)
}

fn add(total: &mut Amounts, amounts: Amounts) {
    total.iter_mut().zip(amounts).for_each(|(total, amount)| *total += amount);
}
