//! Requests to a served model that have texts, which the server tokenizes.

use futures_util::future::BoxFuture;
use telegpu_graph::{Error, HostTensor, Result, refuse};
use telegpu_proto::v1::text_service_client::TextServiceClient;
use telegpu_proto::v1::{EmbedRequest, Rank, RerankRequest};

use super::served::ServedModel;
use crate::connection::Channel;

/// More texts than fit these two bounds go in several requests, one after the other.
const TEXTS_PER_REQUEST: usize = 1024;
const BYTES_PER_REQUEST: usize = 4 << 20;

impl ServedModel {
    /// Starts a request for a vector for each text. There may be any number of them.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl Into<String>>) -> Embed {
        let settings = EmbedRequest { model: self.name.clone(), version: self.version, ..Default::default() };
        Embed { model: self.clone(), texts: texts.into_iter().map(Into::into).collect(), settings }
    }

    /// Starts a request that scores how well each text answers the query. It gives their ranks, best first.
    pub fn rerank(
        &self,
        query: impl Into<String>,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Rerank {
        let settings = RerankRequest {
            model: self.name.clone(),
            version: self.version,
            query: query.into(),
            ..Default::default()
        };
        Rerank { model: self.clone(), texts: texts.into_iter().map(Into::into).collect(), settings }
    }
}

/// A request for embeddings. What it leaves unset is as the model's folder and settings say.
#[derive(Clone, Debug)]
#[must_use = "it is only sent when awaited"]
pub struct Embed {
    model: ServedModel,
    texts: Vec<String>,
    settings: EmbedRequest,
}

/// What a model gave for some texts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embeddings {
    /// It has a row of f32 for each text.
    pub vectors: HostTensor,
    /// The tokens of all texts, after any truncation.
    pub tokens: u64,
}

/// A request for the scores of some texts.
#[derive(Clone, Debug)]
#[must_use = "it is only sent when awaited"]
pub struct Rerank {
    model: ServedModel,
    texts: Vec<String>,
    settings: RerankRequest,
}

impl Embed {
    /// Says whether a text that is too long is cut, or else refused.
    pub fn truncate(mut self, truncate: impl Into<Option<bool>>) -> Self {
        self.settings.truncate = truncate.into();
        self
    }

    /// Says whether each vector is scaled to a length of 1.
    pub fn normalize(mut self, normalize: impl Into<Option<bool>>) -> Self {
        self.settings.normalize = normalize.into();
        self
    }

    /// Keeps only this many leading elements of each vector, before it is scaled.
    pub fn dimensions(mut self, dimensions: impl Into<Option<u32>>) -> Self {
        self.settings.dimensions = dimensions.into();
        self
    }

    /// Puts the model's prompt of this name before each text, such as `query`.
    pub fn prompt(mut self, name: impl Into<String>) -> Self {
        self.settings.prompt_name = Some(name.into());
        self
    }
}

impl Rerank {
    /// Says whether a query and a text that are too long together are cut, or else refused.
    pub fn truncate(mut self, truncate: impl Into<Option<bool>>) -> Self {
        self.settings.truncate = truncate.into();
        self
    }

    /// Asks for the model's logits, in place of scores between 0 and 1.
    pub fn raw_scores(mut self, are_raw: bool) -> Self {
        self.settings.raw_scores = are_raw;
        self
    }
}

impl IntoFuture for Embed {
    type Output = Result<Embeddings>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Self { model, texts, settings } = self;
            let count = texts.len();
            let mut values = Vec::new();
            let mut tokens = 0;
            let mut width = None;
            for (first, texts) in in_requests(texts, 0) {
                let request = EmbedRequest { texts, ..settings.clone() };
                let call = model
                    .connection()
                    .call(None, request, async |channel, request| service(channel).embed(request).await);
                let mut reply = model.await_reply(call).await.map_err(|error| counted_from(first, error))?;
                if *width.get_or_insert(reply.dimensions) != reply.dimensions {
                    refuse!(
                        ModelNotFound,
                        "the model was replaced by one of another width meanwhile; name its version"
                    );
                }
                values.append(&mut reply.values);
                tokens += reply.tokens;
            }
            Ok(Embeddings { vectors: HostTensor::new([count, width.unwrap_or(0) as usize], values)?, tokens })
        })
    }
}

impl IntoFuture for Rerank {
    type Output = Result<Vec<Rank>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Self { model, texts, settings } = self;
            let mut ranks = Vec::new();
            for (first, texts) in in_requests(texts, settings.query.len()) {
                let request = RerankRequest { texts, ..settings.clone() };
                let call = model
                    .connection()
                    .call(None, request, async |channel, request| service(channel).rerank(request).await);
                let reply = model.await_reply(call).await.map_err(|error| counted_from(first, error))?;
                ranks.extend(
                    reply.ranks.into_iter().map(|rank| Rank { index: rank.index + first as u32, ..rank }),
                );
            }
            ranks.sort_by(|one, other| other.score.total_cmp(&one.score));
            Ok(ranks)
        })
    }
}

/// The client sets no limit on a reply's size, since the server has its own.
fn service(channel: Channel) -> TextServiceClient<Channel> {
    TextServiceClient::new(channel).max_decoding_message_size(usize::MAX)
}

/// Divides the texts, and gives each part with the index of its first. The server counts `extra_bytes` for each text.
fn in_requests(texts: Vec<String>, extra_bytes: usize) -> Vec<(usize, Vec<String>)> {
    let mut parts: Vec<(usize, Vec<String>)> = Vec::new();
    let mut bytes = 0;
    for (index, text) in texts.into_iter().enumerate() {
        let own_bytes = text.len() + extra_bytes;
        bytes += own_bytes;
        match parts.last_mut() {
            Some((_, part)) if part.len() < TEXTS_PER_REQUEST && bytes <= BYTES_PER_REQUEST => {
                part.push(text)
            }
            _ => {
                bytes = own_bytes;
                parts.push((index, vec![text]));
            }
        }
    }
    parts
}

/// The server names a text by its index in one request, and the caller knows it by its index among all.
fn counted_from(first: usize, error: Error) -> Error {
    let named = error.message().strip_prefix("text ").and_then(|rest| rest.split_once(": "));
    let Some((Ok(index), problem)) = named.map(|(index, problem)| (index.parse::<usize>(), problem)) else {
        return error;
    };
    let renamed = error.reason().error(format!("text {}: {problem}", first.saturating_add(index)));
    renamed.with_request_id(error.request_id().map(str::to_owned))
}
