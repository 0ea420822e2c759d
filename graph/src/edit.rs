//! Changes to a graph, by its nodes' names.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::limits::{MAX_COMPOSED_NAME_BYTES, MAX_NAME_BYTES};
use crate::ops::attribute_letters;
use crate::{Attribute, GraphDef, NodeDef, Quoted, Result, Size, quoted_list, refuse};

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
    /// Returns the definition after all of the edits. The result has yet to be checked.
    pub fn edited(&self, edits: &[Edit]) -> Result<Self> {
        let graph = Self {
            inputs: self.inputs.clone(),
            nodes: Vec::new(),
            outputs: self.outputs.clone(),
            no_fuse: self.no_fuse,
        };
        let mut editor =
            Editor { graph, nodes: Vec::new(), positions: HashMap::new(), composed_name_bytes: 0 };
        for node in &self.nodes {
            editor.add(node.clone())?;
        }
        for edit in edits {
            editor.apply(edit)?;
        }
        let nodes = editor.nodes.into_iter().flatten().map(EditedNode::finish).collect();
        Ok(Self { nodes, ..editor.graph })
    }
}

struct Editor {
    graph: GraphDef,
    /// A removed node leaves a gap, so that positions hold.
    nodes: Vec<Option<EditedNode>>,
    positions: HashMap<String, usize>,
    composed_name_bytes: usize,
}

/// A node with its changes kept aside, so that no edit has to search one of the node's lists.
struct EditedNode {
    node: NodeDef,
    /// The node's `after` list moves here when an edit first touches it.
    after: BTreeSet<String>,
    /// The attributes that were set, under the letters that all spellings of a name share.
    attributes: BTreeMap<Vec<u8>, (String, Attribute)>,
}

impl EditedNode {
    fn after(&mut self) -> &mut BTreeSet<String> {
        self.after.extend(self.node.after.drain(..));
        &mut self.after
    }

    fn finish(self) -> NodeDef {
        let Self { mut node, after, attributes } = self;
        node.after.extend(after);
        if !attributes.is_empty() {
            node.attributes
                .retain(|name, _| !attributes.contains_key(&Vec::from_iter(attribute_letters(name))));
            node.attributes.extend(attributes.into_values());
        }
        node
    }
}

impl Editor {
    fn apply(&mut self, edit: &Edit) -> Result<()> {
        match edit {
            Edit::AddEdge { earlier, later } => _ = self.node(later)?.after().insert(earlier.clone()),
            Edit::RemoveEdge { earlier, later } => {
                if !self.node(later)?.after().remove(earlier) {
                    refuse!(
                        InvalidGraph,
                        "no ordering edge leads from {} to {}; an edge that carries data goes only with its node",
                        Quoted(earlier),
                        Quoted(later)
                    );
                }
            }
            Edit::AddNode(node) => self.add(node.clone())?,
            Edit::ReplaceNode(new) => {
                let edited = self.node(&new.name)?;
                let kept = std::mem::replace(&mut edited.node, new.clone()).after;
                edited.after().extend(kept);
                edited.attributes.clear();
            }
            Edit::RemoveNode(name) => {
                self.node(name)?;
                if let Some(position) = self.positions.remove(name) {
                    self.nodes[position] = None;
                }
            }
            Edit::SetAttribute { node, name, value } => {
                let letters = attribute_letters(name).collect();
                self.node(node)?.attributes.insert(letters, (name.clone(), value.clone()));
            }
            Edit::SetOutputs(names) => self.graph.outputs.clone_from(names),
            Edit::Compose { prefix, graph, connections } => self.compose(prefix, graph, connections)?,
        }
        Ok(())
    }

    fn node(&mut self, name: &str) -> Result<&mut EditedNode> {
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
        self.nodes.push(Some(EditedNode { node, after: BTreeSet::new(), attributes: BTreeMap::new() }));
        Ok(())
    }

    /// A long prefix makes every mention of a short name long, so the total is checked before any is made.
    fn count_composed_names(
        &mut self,
        prefix: &str,
        inner: &GraphDef,
        connections: &BTreeMap<String, String>,
    ) -> Result<()> {
        let of_nodes = inner.nodes.iter().flat_map(|node| {
            [&node.name].into_iter().chain(&node.inputs).chain(&node.outputs).chain(&node.after)
        });
        let names = inner.inputs.iter().map(|input| &input.name).chain(&inner.outputs).chain(of_nodes);
        let renamed_bytes =
            |name: &String| connections.get(name).map_or(prefix.len() + 1 + name.len(), String::len);
        self.composed_name_bytes += names.map(renamed_bytes).sum::<usize>();
        if self.composed_name_bytes > MAX_COMPOSED_NAME_BYTES {
            refuse!(
                LimitExceeded,
                "the composed graphs' names would take over {}; use shorter prefixes and connections",
                Size(MAX_COMPOSED_NAME_BYTES as u64)
            );
        }
        Ok(())
    }

    fn compose(
        &mut self,
        prefix: &str,
        inner: &GraphDef,
        connections: &BTreeMap<String, String>,
    ) -> Result<()> {
        let inputs: BTreeSet<_> = inner.inputs.iter().map(|input| input.name.as_str()).collect();
        if let Some(unknown) = connections.keys().find(|name| !inputs.contains(name.as_str())) {
            refuse!(
                InvalidGraph,
                "the composed graph has no input {}; it has {}",
                Quoted(unknown),
                quoted_list(inputs)
            );
        }
        if prefix.len() > MAX_NAME_BYTES || connections.values().any(|name| name.len() > MAX_NAME_BYTES) {
            refuse!(InvalidGraph, "the prefix or a connection is longer than a name may be; shorten it");
        }
        self.count_composed_names(prefix, inner, connections)?;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reason;

    #[test]
    fn the_last_setting_of_an_attribute_counts_in_any_spelling() {
        let graph = GraphDef {
            nodes: vec![NodeDef::new("y", "Gemm", ["a", "b"]).with("transA", 0).with("beta", 2)],
            ..GraphDef::default()
        };
        let set = |name: &str, value| Edit::SetAttribute {
            node: "y".into(),
            name: name.into(),
            value: Attribute::Int(value),
        };
        let edited = graph.edited(&[set("TRANSA", 5), set("trans_a", 1)]).unwrap();
        assert_eq!(edited.nodes, [NodeDef::new("y", "Gemm", ["a", "b"]).with("trans_a", 1).with("beta", 2)]);

        let replacement = NodeDef::new("y", "Add", ["a", "b"]);
        let replaced = graph.edited(&[set("alpha", 3), Edit::ReplaceNode(replacement.clone())]).unwrap();
        assert_eq!(replaced.nodes, [replacement]);
    }

    #[test]
    fn a_composition_whose_names_would_be_huge_is_refused() {
        let mentions = MAX_COMPOSED_NAME_BYTES / MAX_NAME_BYTES;
        let graph =
            GraphDef { nodes: vec![NodeDef::new("y", "Concat", vec!["x"; mentions])], ..GraphDef::default() };
        let compose =
            Edit::Compose { prefix: "p".repeat(MAX_NAME_BYTES - 2), graph, connections: BTreeMap::new() };
        let outcome = GraphDef::default().edited(&[compose]).map(drop);
        assert_eq!(outcome.unwrap_err().reason(), Reason::LimitExceeded);
    }
}
