//! Changes to a graph, by its nodes' names.

use std::collections::{BTreeMap, HashMap};

use crate::ops::same_attribute;
use crate::{Attribute, GraphDef, NodeDef, Quoted, Result, quoted_list, refuse};

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// Makes `later` wait for `earlier`.
    AddEdge {
        earlier: String,
        later: String,
    },
    RemoveEdge {
        earlier: String,
        later: String,
    },
    AddNode(NodeDef),
    /// Replaces the node of the same name. Its ordering edges stay.
    ReplaceNode(NodeDef),
    RemoveNode(String),
    SetAttribute {
        node: String,
        name: String,
        value: Attribute,
    },
    SetOutputs(Vec<String>),
    /// Adds a copy of another graph, with `prefix/` before each name. Its outputs become outputs.
    /// `connections` feeds its inputs with values of this graph, and the rest become inputs.
    Compose {
        prefix: String,
        graph: GraphDef,
        connections: BTreeMap<String, String>,
    },
}

impl GraphDef {
    /// The definition after all of the edits. It has yet to be checked.
    pub fn edited(&self, edits: &[Edit]) -> Result<Self> {
        let mut editor = Editor {
            graph: Self { nodes: Vec::new(), ..self.clone() },
            nodes: Vec::new(),
            positions: HashMap::new(),
        };
        self.nodes.iter().try_for_each(|node| editor.add(node.clone()))?;
        edits.iter().try_for_each(|edit| editor.apply(edit))?;
        Ok(Self { nodes: editor.nodes.into_iter().flatten().collect(), ..editor.graph })
    }
}

struct Editor {
    graph: GraphDef,
    /// A removed node leaves a gap, so that positions hold.
    nodes: Vec<Option<NodeDef>>,
    positions: HashMap<String, usize>,
}

impl Editor {
    fn apply(&mut self, edit: &Edit) -> Result<()> {
        match edit {
            Edit::AddEdge { earlier, later } => {
                let after = &mut self.node(later)?.after;
                after.extend((!after.contains(earlier)).then(|| earlier.clone()));
            }
            Edit::RemoveEdge { earlier, later } => {
                let after = &mut self.node(later)?.after;
                if !after.contains(earlier) {
                    refuse!(
                        InvalidGraph,
                        "no ordering edge leads from {} to {}; an edge that carries data goes only with its node",
                        Quoted(earlier),
                        Quoted(later)
                    );
                }
                after.retain(|name| name != earlier);
            }
            Edit::AddNode(node) => self.add(node.clone())?,
            Edit::ReplaceNode(new) => {
                let node = self.node(&new.name)?;
                let kept = std::mem::replace(node, new.clone()).after;
                node.after.extend(kept);
                node.after.sort();
                node.after.dedup();
            }
            Edit::RemoveNode(name) => {
                self.node(name)?;
                self.positions.remove(name).into_iter().for_each(|position| self.nodes[position] = None);
            }
            Edit::SetAttribute { node, name, value } => {
                let attributes = &mut self.node(node)?.attributes;
                attributes.retain(|other, _| !same_attribute(other, name));
                attributes.insert(name.clone(), value.clone());
            }
            Edit::SetOutputs(names) => self.graph.outputs.clone_from(names),
            Edit::Compose { prefix, graph, connections } => self.compose(prefix, graph, connections)?,
        }
        Ok(())
    }

    fn node(&mut self, name: &str) -> Result<&mut NodeDef> {
        match self.positions.get(name).and_then(|&position| self.nodes[position].as_mut()) {
            Some(node) => Ok(node),
            None => refuse!(InvalidGraph, "the graph has no node {}; check the spelling", Quoted(name)),
        }
    }

    fn add(&mut self, node: NodeDef) -> Result<()> {
        if self.positions.insert(node.name.clone(), self.nodes.len()).is_some() {
            refuse!(
                InvalidGraph,
                "the graph already has a node {}; replace it, or pick another name",
                Quoted(&node.name)
            );
        }
        self.nodes.push(Some(node));
        Ok(())
    }

    fn compose(
        &mut self,
        prefix: &str,
        inner: &GraphDef,
        connections: &BTreeMap<String, String>,
    ) -> Result<()> {
        let inputs: std::collections::BTreeSet<_> =
            inner.inputs.iter().map(|input| input.name.as_str()).collect();
        if let Some(unknown) = connections.keys().find(|name| !inputs.contains(name.as_str())) {
            refuse!(
                InvalidGraph,
                "the composed graph has no input {}; it has {}",
                Quoted(unknown),
                quoted_list(inputs)
            );
        }
        if prefix.len() > crate::limits::MAX_NAME_BYTES
            || connections.values().any(|name| name.len() > crate::limits::MAX_NAME_BYTES)
        {
            refuse!(InvalidGraph, "the prefix or a connection is longer than a name may be; shorten it");
        }
        let rename = |name: &mut String| {
            if !name.is_empty() {
                *name = connections.get(name).cloned().unwrap_or_else(|| format!("{prefix}/{name}"));
            }
        };
        let mut inner = inner.clone();
        inner.inputs.retain(|input| !connections.contains_key(&input.name));
        inner.inputs.iter_mut().map(|input| &mut input.name).chain(&mut inner.outputs).for_each(rename);
        for mut node in inner.nodes {
            [&mut node.name]
                .into_iter()
                .chain(&mut node.inputs)
                .chain(&mut node.outputs)
                .chain(&mut node.after)
                .for_each(rename);
            self.add(node)?;
        }
        self.graph.inputs.extend(inner.inputs);
        self.graph.outputs.extend(inner.outputs);
        Ok(())
    }
}
