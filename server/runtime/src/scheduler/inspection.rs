//! Has the worker describe a plan segment by segment, each in a turn of its own, and joins the answers.

use std::collections::BTreeSet;

use telegpu_graph::Result;
use telegpu_graph::inspection::{RunningGraph, RunningNode};
use telegpu_ipc::messages::{Detail, Request};

use super::segments::Unfinished;
use super::{Caller, Launch, Scheduler, wrong_answer};
use crate::supervisor::Completion;

/// An inspection whose requests have all gone to the worker.
pub struct SentInspection {
    segments: Vec<Completion>,
}

impl Scheduler {
    pub async fn inspect(&self, launch: &Launch, caller: &Caller, profiles: bool) -> Result<SentInspection> {
        let plan = self.plan(launch, &caller.user, &mut None).await?;
        let count = plan.summary.segments.len() as u32;
        let cost = (launch.estimate + launch.planning_time()) / count;
        caller.until_present(&launch.tensors()).await?;
        // Like an open run, an inspection of several segments holds its scratch between its turns.
        let places = self.places_of(caller.user.payer());
        let _place = if count > 1 { Some(places.acquire().await) } else { None };
        let mut unfinished = Unfinished { link: &self.link, launch: None };
        let mut segments = Vec::new();
        for segment in 0..count {
            let turn = self.launches.turn(&caller.user, cost).await;
            let launch = *unfinished.launch.insert(launch.define());
            let request = Request::Inspect { launch, segment, profiles };
            segments.push(self.link.request(caller.user.payer(), request, turn));
        }
        unfinished.launch = None;
        Ok(SentInspection { segments })
    }
}

impl SentInspection {
    /// Returns the segments as one graph, in which the first nodes of each wait for the last ones of the one before.
    pub async fn finish(self) -> Result<RunningGraph> {
        let mut whole = RunningGraph::default();
        let mut latest_ends = BTreeSet::new();
        for completion in self.segments {
            let Detail::Running(mut segment) = completion.wait().await?.detail else {
                return Err(wrong_answer());
            };
            if !segment.nodes.is_empty() {
                latest_ends = renumber(&mut segment.nodes, whole.nodes.len() as u32, &latest_ends);
            }
            whole.nodes.extend(segment.nodes);
            whole.sources.extend(segment.sources);
            whole.notes.extend(segment.notes);
            whole.scratch_bytes = segment.scratch_bytes;
        }
        whole.notes.sort();
        whole.notes.dedup();
        Ok(whole)
    }
}

/// Numbers the nodes from `first` on, and puts them after `earlier_ends`. Returns those that none of them waits for.
fn renumber(nodes: &mut [RunningNode], first: u32, earlier_ends: &BTreeSet<u32>) -> BTreeSet<u32> {
    let mut ends = BTreeSet::from_iter((first..).take(nodes.len()));
    for node in nodes {
        for earlier in &mut node.after {
            *earlier += first;
            ends.remove(earlier);
        }
        if node.after.is_empty() {
            node.after.extend(earlier_ends);
        }
    }
    ends
}
