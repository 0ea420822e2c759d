//! Finds or makes the plan for a key.

use std::collections::VecDeque;
use std::rc::Rc;

use telegpu_compiler::Backend;
use telegpu_graph::Result;
use telegpu_ipc::messages::{Detail, PlanDef, ProgramId};

use crate::instances::{CachedPlan, Tuning};
use crate::key::Key;
use crate::planning::Notice;
use crate::worker::Worker;

impl<B: Backend> Worker<B> {
    /// Starts to make a plan in the background. If it is in the cache, this returns the answer at once.
    pub(crate) fn plan_ahead(&mut self, request: u64, definition: &PlanDef) -> Result<Option<Detail>> {
        let PlanDef { id, program, inputs, aliased, owner } = definition.clone();
        let key = Key::new(owner, program, inputs, aliased);
        if let Some(cached) = self.cache.peek_mut(&key) {
            cached.notice.get_or_insert_with(|| self.planner.notice(id));
            return Ok(Some(cached.loaded.describe()));
        }
        let notice = self.planner.notice(id);
        self.start_planning(request, program, key, Some(notice)).map(|()| None)
    }

    pub(crate) fn start_planning(
        &mut self,
        request: u64,
        program: ProgramId,
        key: Rc<Key>,
        notice: Option<Notice>,
    ) -> Result<()> {
        self.planner.start(request, self.graphs.source(program, &key)?, key, notice)
    }

    pub(crate) fn take_plan(&mut self, program: ProgramId, key: &Rc<Key>) -> Result<Box<CachedPlan<B>>> {
        let (loaded, notice) = self.planner.take(&self.backend, key, || self.graphs.source(program, key))?;
        Ok(Box::new(CachedPlan {
            host_bytes: loaded.host_bytes + key.host_bytes(),
            arguments: key.inputs.len() + loaded.plan.outputs.len(),
            scalars: loaded.plan.scalars.as_slice().into(),
            loaded: Rc::new(loaded),
            notice,
            has_run: false,
            tuning: Some(Tuning::FIRST),
            instances: Vec::new(),
            overwritten: VecDeque::new(),
        }))
    }
}
