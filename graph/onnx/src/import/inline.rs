//! Writes out a model's local functions and the branches of its `If`s, so that one list of nodes is left.
//!
//! Each result of an `If` becomes a choice between two values, of which a launch computes only one.

use std::collections::HashMap;

use prost::Message;
use telegpu_graph::{Quoted, Result, refuse};

use super::operators::is_known;
use super::schema::{AttributeProto, FunctionProto, GraphProto, NodeProto, is_standard};

const DEEPEST_NESTING: usize = 32;
/// A small file of functions that call each other must not unfold into any amount of memory.
const MOST_ADDED_BYTES: usize = 1 << 30;
/// This is about what a node takes in memory beyond its encoding, once it has been translated.
const BYTES_PER_NODE: usize = 2048;

struct Inliner<'a> {
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    graph: GraphProto,
    scopes: usize,
    added_bytes: usize,
}

/// The names and the attributes that the nodes of one function or branch see.
#[derive(Default)]
struct Scope<'a> {
    /// The main graph is number 0, and its names stay as they are.
    number: usize,
    depth: usize,
    names: HashMap<String, String>,
    attributes: HashMap<String, AttributeProto>,
    /// A branch also sees what the graph around it does.
    outer: Option<&'a Scope<'a>>,
}

pub fn flatten(mut graph: GraphProto, functions: &[FunctionProto]) -> Result<GraphProto> {
    let nodes = std::mem::take(&mut graph.nodes);
    let functions =
        functions.iter().map(|function| ([&*function.domain, &function.name, &function.overload], function));
    let mut inliner = Inliner { functions: functions.collect(), graph, scopes: 0, added_bytes: 0 };
    inliner.add_all(nodes, &mut Scope::default())?;
    Ok(inliner.graph)
}

impl Scope<'_> {
    fn chain(&self) -> impl Iterator<Item = &Scope<'_>> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    fn resolve(&self, name: &str) -> String {
        self.chain().find_map(|scope| scope.names.get(name)).map_or(name, String::as_str).to_owned()
    }

    fn define(&mut self, name: &mut String) {
        if self.number > 0 && !name.is_empty() {
            let own = format!("{name}@{}", self.number);
            self.names.insert(std::mem::replace(name, own.clone()), own);
        }
    }

    /// An attribute that refers to one which the call has left out is left out too.
    fn value_of(&self, attribute: AttributeProto) -> Option<AttributeProto> {
        if attribute.reference.is_empty() {
            return Some(attribute);
        }
        let given = self.chain().find_map(|scope| scope.attributes.get(&attribute.reference))?;
        Some(AttributeProto { name: attribute.name, ..given.clone() })
    }
}

impl Inliner<'_> {
    fn add_all(&mut self, nodes: impl IntoIterator<Item = NodeProto>, scope: &mut Scope) -> Result<()> {
        for mut node in nodes {
            node.inputs = node.inputs.iter().map(|name| scope.resolve(name)).collect();
            let attributes = std::mem::take(&mut node.attributes).into_iter();
            for attribute in attributes.filter_map(|attribute| scope.value_of(attribute)) {
                self.count(scope, attribute.encoded_len())?;
                node.attributes.push(attribute);
            }
            node.outputs.iter_mut().for_each(|name| scope.define(name));
            self.count(
                scope,
                BYTES_PER_NODE
                    + node
                        .inputs
                        .iter()
                        .chain(&node.outputs)
                        .map(|name| name.len() + size_of::<String>())
                        .sum::<usize>(),
            )?;
            let is_own = is_standard(&node.domain) && is_known(&node.op);
            match self.functions.get(&[&*node.domain, &node.op, &node.overload]).copied() {
                _ if is_own && node.op == "If" => self.add_choice(node, scope)?,
                Some(function) if !is_own => self.add_call(node, function, scope.depth)?,
                _ => self.graph.nodes.push(node),
            }
        }
        Ok(())
    }

    fn count(&mut self, scope: &Scope, bytes: usize) -> Result<()> {
        self.added_bytes += if scope.number > 0 { bytes } else { 0 };
        if self.added_bytes > MOST_ADDED_BYTES {
            refuse!(
                LimitExceeded,
                "written out, the model's functions take more than 1 GiB; export it with its weights as initializers, or split it"
            );
        }
        Ok(())
    }

    fn open<'a>(&mut self, outer_depth: usize) -> Result<Scope<'a>> {
        if outer_depth >= DEEPEST_NESTING {
            refuse!(
                LimitExceeded,
                "functions and branches are nested more than {DEEPEST_NESTING} deep; a function must not call itself"
            );
        }
        self.scopes += 1;
        Ok(Scope { number: self.scopes, depth: outer_depth + 1, ..Scope::default() })
    }

    fn add_call(&mut self, call: NodeProto, function: &FunctionProto, depth: usize) -> Result<()> {
        if call.inputs.len() > function.inputs.len() || call.outputs.len() > function.outputs.len() {
            refuse!(
                InvalidGraph,
                "a call of {} has more inputs or outputs than the function; export the model again",
                Quoted(&call.op)
            );
        }
        let mut scope = self.open(depth)?;
        self.count(&scope, function.encoded_len())?;
        let given = call.inputs.into_iter().chain(std::iter::repeat(String::new()));
        scope.names = function.inputs.iter().cloned().zip(given).collect();
        let attributes = function.defaults.iter().cloned().chain(call.attributes);
        scope.attributes = attributes.map(|attribute| (attribute.name.clone(), attribute)).collect();
        self.add_all(function.nodes.iter().cloned(), &mut scope)?;
        for (output, result) in call.outputs.into_iter().zip(&function.outputs) {
            self.give(output, "Identity", vec![scope.resolve(result)]);
        }
        Ok(())
    }

    fn add_choice(&mut self, mut node: NodeProto, outer: &Scope) -> Result<()> {
        let mut operands = vec![node.inputs.clone(); node.outputs.len()];
        for name in ["then_branch", "else_branch"] {
            let branch = node
                .attributes
                .iter_mut()
                .find(|attribute| attribute.name == name)
                .and_then(|found| found.graph.take());
            let Some(branch) =
                branch.filter(|branch| branch.outputs.len() == operands.len() && node.inputs.len() == 1)
            else {
                refuse!(
                    InvalidGraph,
                    "an If needs one condition, and a {name} with a value for each output; export the model again"
                );
            };
            let mut scope = Scope { outer: Some(outer), ..self.open(outer.depth)? };
            for mut initializer in branch.initializers {
                scope.define(&mut initializer.name);
                self.graph.initializers.push(initializer);
            }
            self.graph.sparse_initializers.extend(branch.sparse_initializers);
            self.add_all(branch.nodes, &mut scope)?;
            operands
                .iter_mut()
                .zip(&branch.outputs)
                .for_each(|(own, result)| own.push(scope.resolve(&result.name)));
        }
        node.outputs.into_iter().zip(operands).for_each(|(output, inputs)| self.give(output, "If", inputs));
        Ok(())
    }

    fn give(&mut self, output: String, op: &str, inputs: Vec<String>) {
        if !output.is_empty() {
            self.graph.nodes.push(NodeProto {
                inputs,
                outputs: vec![output],
                op: op.to_owned(),
                ..NodeProto::default()
            });
        }
    }
}
