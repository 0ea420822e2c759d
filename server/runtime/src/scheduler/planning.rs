//! Has the worker make a launch's plan before the launch takes its turn, so that nobody else waits for the compiler.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use foldhash::fast::RandomState;
use telegpu_graph::{Known, Result};
use telegpu_ipc::messages::{Detail, PlanDef, PlanId, ProgramId, Request, Structure};
use tokio::sync::OwnedSemaphorePermit;

use super::{Launch, Program, Scheduler, Turn, wrong_answer};
use crate::parking::Need;
use crate::supervisor::{Held, KnownPlan};
use crate::users::User;

static ID_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// One of the few plans that a user may have in the making at once.
struct PlanningTurn {
    permit: Option<OwnedSemaphorePermit>,
}

impl Held for PlanningTurn {
    fn shows_if_stuck(&self) -> bool {
        false
    }

    fn let_go(&mut self) {
        self.permit = None;
    }
}

impl Scheduler {
    /// Returns the memory that a launch needs beside its tensors. One with stages makes room for each of them by itself.
    pub async fn scratch_of(&self, launch: &Launch, user: &User, turn: &mut Option<Turn>) -> Result<Need> {
        if launch.has_stages() {
            return Ok(Need::default());
        }
        let summary = &self.plan(launch, user, turn).await?.summary;
        let is_long = summary.segments.len() > 1 || launch.time_as_one_slice().is_none();
        Ok(Need { scratch: summary.scratch_bytes, is_long, ..Need::default() })
    }

    /// Waits until the worker has the launch's plan. If that means waiting, the caller's turn on the device is given back first.
    pub(super) async fn plan(
        &self,
        launch: &Launch,
        user: &User,
        turn: &mut Option<Turn>,
    ) -> Result<Arc<KnownPlan>> {
        if let Some(plan) = self.link.plans.get(launch.plan_id()) {
            return Ok(plan);
        }
        if let Some(turn) = turn.take() {
            turn.give_back();
        }
        Box::pin(self.request_plan(launch, user)).await
    }

    /// Launches that need the same plan wait for one request.
    async fn request_plan(&self, launch: &Launch, user: &User) -> Result<Arc<KnownPlan>> {
        let turn = self.planning_turn(user).await;
        let id = launch.plan_id();
        let request = async || {
            let request = Request::Plan(Box::new(launch.plan_definition(id)));
            let Detail::Planned(summary) = self.await_plan(user, request, turn).await? else {
                return Err(wrong_answer());
            };
            Ok(Arc::new(KnownPlan { summary: *summary, open_run: Default::default() }))
        };
        self.link.plans.entry(id).get_or_try_init(request).await.cloned()
    }

    /// Waits for a request that the worker answers from a planning thread.
    pub(super) async fn plan_in_turn(&self, user: &User, request: Request) -> Result<()> {
        let turn = self.planning_turn(user).await;
        self.await_plan(user, request, turn).await.map(drop)
    }

    /// A user's turns are for all devices, so none is spent on a worker that does not respond.
    async fn planning_turn(&self, user: &User) -> PlanningTurn {
        loop {
            self.link.until_responsive_is(true).await;
            let permit = user.planning_turn().await;
            if self.link.is_responsive() {
                return PlanningTurn { permit };
            }
        }
    }

    /// Loading the plan takes the worker's own thread, so the user is billed for that.
    async fn await_plan(&self, user: &User, request: Request, turn: PlanningTurn) -> Result<Detail> {
        let outcome = self.link.request(user.payer(), request, turn).wait().await?;
        self.charge(user, outcome.bill);
        Ok(outcome.detail)
    }
}

impl Launch {
    /// Two plans that get the same id by chance cost only time, since the worker goes by their whole keys.
    fn plan_id(&self) -> PlanId {
        self.prepared.plan_id(|| {
            let PlanDef { program, inputs, aliased, owner, .. } = self.plan_definition(PlanId(0));
            PlanId(ID_HASHER.hash_one((owner, Structure::of(program), inputs, aliased)))
        })
    }

    fn plan_definition(&self, id: PlanId) -> PlanDef {
        let (known, results) = match &self.program {
            Program::Gemm(_) => (&[][..], 1),
            Program::Graph(graph, known) => (&known[..], graph.graph.outputs().len()),
        };
        let inputs = self.inputs.iter().enumerate().map(|(input, tensor)| Known {
            spec: tensor.spec.clone(),
            value: known.get(input).and_then(|known| known.value.clone()),
        });
        let input_ids = HashSet::from_iter(self.inputs.iter().map(|tensor| tensor.id));
        // An inspection has no output tensors.
        let is_aliased =
            |output: usize| self.outputs.get(output).is_some_and(|tensor| input_ids.contains(&tensor.id));
        PlanDef {
            id,
            program: self.program.id(),
            inputs: inputs.collect(),
            aliased: (0..results).map(is_aliased).collect(),
            owner: self.plan_owner,
        }
    }
}

impl Program {
    pub(super) fn id(&self) -> ProgramId {
        match self {
            Program::Gemm(gemm) => ProgramId::Gemm(*gemm),
            Program::Graph(graph, _) => ProgramId::Graph(graph.id),
        }
    }
}
