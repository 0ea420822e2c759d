//! Converts the edits of a graph, and their outcome.

use std::time::Duration;

use telegpu_graph::inspection::{EditEffect, Edited};
use telegpu_graph::{Edit, Error, Result};

use super::graph::{attribute, attribute_def, node, node_def};
use super::required;
use crate::v1::{self, edit::Change};

impl From<&Edit> for v1::Edit {
    fn from(edit: &Edit) -> Self {
        let change = match edit.clone() {
            Edit::AddEdge { earlier, later } => Change::AddEdge(v1::Edge { earlier, later }),
            Edit::RemoveEdge { earlier, later } => Change::RemoveEdge(v1::Edge { earlier, later }),
            Edit::AddNode(new) => Change::AddNode(node(&new)),
            Edit::ReplaceNode(new) => Change::ReplaceNode(node(&new)),
            Edit::RemoveNode(name) => Change::RemoveNode(name),
            Edit::SetAttribute { node, name, value } => {
                Change::SetAttribute(v1::SetAttribute { node, name, value: Some(attribute(&value)) })
            }
            Edit::SetOutputs(values) => Change::SetOutputs(v1::TextList { values }),
            Edit::Compose { prefix, graph, connections } => Change::Compose(v1::Compose {
                prefix,
                graph: Some((&graph).into()),
                connections: connections.into_iter().collect(),
            }),
        };
        Self { change: Some(change) }
    }
}

impl TryFrom<v1::Edit> for Edit {
    type Error = Error;

    fn try_from(edit: v1::Edit) -> Result<Self> {
        Ok(match required(edit.change, "an edit's change")? {
            Change::AddEdge(v1::Edge { earlier, later }) => Edit::AddEdge { earlier, later },
            Change::RemoveEdge(v1::Edge { earlier, later }) => Edit::RemoveEdge { earlier, later },
            Change::AddNode(new) => Edit::AddNode(node_def(new)?),
            Change::ReplaceNode(new) => Edit::ReplaceNode(node_def(new)?),
            Change::RemoveNode(name) => Edit::RemoveNode(name),
            Change::SetAttribute(v1::SetAttribute { node, name, value }) => {
                Edit::SetAttribute { node, name, value: attribute_def(required(value, "the value")?)? }
            }
            Change::SetOutputs(names) => Edit::SetOutputs(names.values),
            Change::Compose(v1::Compose { prefix, graph, connections }) => Edit::Compose {
                prefix,
                graph: required(graph, "the composed graph")?.try_into()?,
                connections: connections.into_iter().collect(),
            },
        })
    }
}

impl From<Edited> for v1::EditGraphResponse {
    fn from(edited: Edited) -> Self {
        let effect = match edited.effect {
            EditEffect::UpdatedInPlace => v1::EditEffect::UpdatedInPlace,
            EditEffect::InstantiatedAgain => v1::EditEffect::InstantiatedAgain,
            EditEffect::NotInstantiated => v1::EditEffect::NotInstantiated,
            _ => v1::EditEffect::Unspecified,
        };
        Self { effect: effect.into(), time_ns: edited.time.as_nanos() as u64 }
    }
}

impl From<v1::EditGraphResponse> for Edited {
    fn from(response: v1::EditGraphResponse) -> Self {
        let effect = match response.effect() {
            v1::EditEffect::UpdatedInPlace => EditEffect::UpdatedInPlace,
            v1::EditEffect::InstantiatedAgain => EditEffect::InstantiatedAgain,
            v1::EditEffect::NotInstantiated | v1::EditEffect::Unspecified => EditEffect::NotInstantiated,
        };
        Self { effect, time: Duration::from_nanos(response.time_ns) }
    }
}
