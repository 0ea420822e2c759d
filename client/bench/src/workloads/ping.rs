//! A call that does no work.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;

use super::case::{Answer, Case, Route};
use super::workload::Workload;
use crate::check::{Oracle, ResultPlace};
use crate::input_cache::InputCache;

#[derive(Args, Clone)]
pub struct Ping {}

impl Workload for Ping {
    const NAME: &str = "ping";
    const SETTINGS: &[&str] = &[];

    fn set(&mut self, _: &str, _: &str, _: &Path) -> Result<bool, String> {
        Ok(false)
    }

    fn case(&self, _: &mut InputCache) -> Result<Case> {
        Ok(Case {
            label: Self::NAME.to_owned(),
            flops: 0.0,
            bytes: 0,
            tokens: 0,
            route: Route::Lease,
            oracle: Oracle::None("a ping has no result"),
            prepare: Box::new(|session| {
                let connection = Arc::new(session.gpu()?.connection().for_any_server());
                Ok(Arc::new(move || {
                    let connection = connection.clone();
                    Ok(Box::pin(async move {
                        connection.server_info().await?;
                        Ok(Answer::without_run(ResultPlace::None))
                    }))
                }))
            }),
        })
    }
}
