//! How a step refers to the buffers and scalars that each launch binds.

/// One of a launch's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Input(usize),
    Output(usize),
    Scratch(usize),
    /// The share of the workspace that a task has to itself. No plan names it, but a back end's own loops may.
    Workspace,
}

/// An index into a launch's scalars.
pub type ScalarId = usize;
