//! A lease's place in the line for a device's memory.

use std::time::{Duration, Instant};

#[derive(Default)]
pub(super) struct PlaceInLine {
    /// Since when it has waited for other leases, and for what.
    pub claim: Option<(Instant, Claim)>,
    standing: Option<Standing>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claim {
    /// It needs this much in all, which it gets once others' long runs have ended.
    Scratch(u64),
    /// Others' tensors have to move.
    Turn,
}

/// A lease's tensors return command by command, so what one command has waited for must count for the next ones too.
#[derive(Clone, Copy)]
struct Standing {
    in_line_since: Instant,
    stage: Stage,
    reached: Instant,
    /// The standing is forgotten this long after its stage was reached.
    length: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// A command got in before the lease's turn was due.
    Early,
    /// It is having its turn, and takes back the rest of its memory without a further wait.
    InTurn,
    /// It was parked before it had had a whole turn, so it keeps its place in the line.
    CutShort,
}

impl PlaceInLine {
    fn standing(&self) -> Option<Standing> {
        self.standing.filter(|standing| standing.reached.elapsed() < standing.length)
    }

    /// Returns since when the lease had stood in line for the turn that it is having.
    pub fn seniority(&self) -> Option<Instant> {
        self.standing().filter(|standing| standing.stage == Stage::InTurn).map(|turn| turn.in_line_since)
    }

    /// Returns how long it has waited for other leases' tensors to move, if it does so now.
    pub fn time_in_line(&self) -> Option<Duration> {
        self.claim.filter(|(_, claim)| *claim == Claim::Turn).map(|(since, _)| since.elapsed())
    }

    /// Takes or keeps the place, or leaves the line.
    pub fn set_claim(&mut self, wanted: Option<Claim>) {
        let kept = self.standing().filter(|standing| standing.stage != Stage::Early);
        let places = [self.claim.map(|(since, _)| since), kept.map(|standing| standing.in_line_since)];
        let since = places.into_iter().flatten().min().unwrap_or_else(Instant::now);
        self.claim = wanted.map(|wanted| (since, wanted));
    }

    /// Notes that a command has got in after a wait, and returns whether that begins the lease's turn.
    pub fn admit(&mut self, in_line_since: Instant, turn_length: Duration) -> bool {
        if self.seniority().is_some() {
            return false;
        }
        let stage = if in_line_since.elapsed() >= turn_length { Stage::InTurn } else { Stage::Early };
        let earlier = self.standing().map_or(in_line_since, |standing| standing.in_line_since);
        let in_line_since = in_line_since.min(earlier);
        self.standing = Some(Standing { in_line_since, stage, reached: Instant::now(), length: turn_length });
        stage == Stage::InTurn
    }

    /// Notes that the lease is parked for another, although it has work to do.
    pub fn cut_short(&mut self) {
        let cut = |standing| Standing { stage: Stage::CutShort, reached: Instant::now(), ..standing };
        self.standing = self.standing().map(cut);
    }
}
