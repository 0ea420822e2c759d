//! What each family of models must say about itself.

use telegpu_graph::{Result, Value};

use crate::config::Config;
use crate::network::Network;
use crate::tokens::{Tokens, Vocabulary};

pub trait Architecture {
    /// Returns the module that holds the layers in a model with a head, and the layer of the tokens' embeddings in it.
    fn names(&self) -> (&'static str, &'static str);

    /// Returns a vector for each token. `base` is the module that holds the layers.
    fn encode<'a>(
        &self,
        base: &Network<'a, '_>,
        config: &Config,
        tokens: &Tokens<'a>,
    ) -> Result<(Value<'a>, Vocabulary)>;

    /// Returns the logits of each text, from the vectors of its tokens. `top` is the whole model.
    fn classify<'a>(
        &self,
        top: &Network<'a, '_>,
        config: &Config,
        tokens: &Tokens<'a>,
        hidden: Value<'a>,
    ) -> Result<Value<'a>>;
}
