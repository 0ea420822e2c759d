//! Running a served model, whose weights stay bound and whose batch several users may pay for.

use std::sync::Arc;
use std::time::Duration;

use telegpu_worker::messages::{Outcome, Request, Run, ToWorker};

use super::fair_queue::{FairQueue, Turn};
use super::{Caller, DeviceGraph, DeviceTensor, Launch, Scheduler};
use crate::supervisor::{Completion, Held};
use crate::users::User;

/// One user's turn, for a run that others may ride in. It costs nothing unless the run goes well.
pub struct BatchTurn {
    turn: Turn,
    queue: Arc<FairQueue>,
    /// Each user's part of the bill. They add up to 1.
    shares: Vec<(User, f64)>,
}

impl Scheduler {
    /// They become the graph's last inputs, and must have been filled.
    pub fn bind_weights(&self, graph: &DeviceGraph, weights: &[Arc<DeviceTensor>]) {
        self.link.tell(&ToWorker::BindWeights(graph.id, weights.iter().map(|weight| weight.id).collect()));
    }

    /// Has the worker plan and instantiate a launch, without running it.
    pub async fn prepare(&self, owner: &User, graph: &DeviceGraph, launch: &Launch) -> Completion {
        let turn = self.launches.turn(owner, graph.planning_time()).await;
        self.link.request(owner.payer(), Request::Prepare(launch.run(1, launch.estimate)), turn)
    }

    /// Of two users, the one with the lower gets the next turn.
    pub fn standing(&self, user: &User) -> f64 {
        self.launches.standing(user)
    }

    /// For time that was taken without a turn.
    pub fn charge(&self, user: &User, time: Duration) {
        self.launches.charge(user, time);
    }

    pub async fn batch_turn(&self, user: &User, estimate: Duration, shares: Vec<(User, f64)>) -> BatchTurn {
        let mut turn = self.turn(&Caller { user: user.clone(), presence: None }, estimate).await;
        turn.bill = Duration::ZERO;
        BatchTurn { turn, queue: self.launches.clone(), shares }
    }

    pub fn run_batch(&self, turn: BatchTurn, plan_owner: &User, launch: &Launch) -> Completion {
        let run = Run { plan_owner: Some(plan_owner.payer()), ..launch.run(1, launch.estimate) };
        self.link.request(turn.user().payer(), Request::Run(run), turn)
    }
}

impl BatchTurn {
    pub fn user(&self) -> &User {
        &self.turn.user
    }
}

impl Held for BatchTurn {
    fn settle(&mut self, outcome: &Outcome) {
        for (user, share) in &self.shares {
            let bill = outcome.bill.mul_f64(*share);
            user.add_device_time(bill);
            if *user == self.turn.user {
                self.turn.bill = bill;
            } else {
                self.queue.charge(user, bill);
            }
        }
    }
}
