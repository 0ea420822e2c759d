//! What a graph on the server is made from.

use std::collections::HashMap;

use telegpu_graph::GraphDef;

use crate::{GraphBuilder, Tensor};

/// A graph's definition, with tensors on the device for some of its inputs. A launch may leave those inputs out.
///
/// [`Client::build_graph`](crate::Client::build_graph) takes one, or a reference to a [`GraphBuilder`] or a [`GraphDef`].
#[derive(Clone, Debug)]
pub struct BoundGraph {
    pub(crate) definition: GraphDef,
    pub(crate) bindings: HashMap<String, Tensor>,
}

impl BoundGraph {
    /// Binds each tensor to the input of its name.
    pub fn new(definition: GraphDef, bindings: HashMap<String, Tensor>) -> Self {
        Self { definition, bindings }
    }
}

impl From<&GraphDef> for BoundGraph {
    fn from(definition: &GraphDef) -> Self {
        Self::new(definition.clone(), HashMap::new())
    }
}

impl From<&GraphBuilder> for BoundGraph {
    fn from(builder: &GraphBuilder) -> Self {
        Self::new(builder.definition(), builder.bindings())
    }
}
