//! Implements `TextService`, which runs served models on texts.

use telegpu_proto::v1::text_service_server::TextService;
use telegpu_proto::v1::*;
use telegpu_serving::text::{Text, TextModel, TextOptions, check_count, ranked};
use tonic::Request;

use super::call::{Answer, answer_charged};
use crate::Front;
use crate::auth::user_of;

#[tonic::async_trait]
impl TextService for Front {
    async fn embed(&self, request: Request<EmbedRequest>) -> Answer<EmbedResponse> {
        let embedded = async {
            let requester = self.requester(user_of(&request)?);
            let EmbedRequest { model, version, texts, truncate, prompt_name, normalize, dimensions } =
                request.into_inner();
            let served = self.models.find_for_text(&model, version, TextModel::embeds)?;
            check_count(texts.len())?;
            let texts = texts.into_iter().map(Text::Plain).collect();
            let options = TextOptions { truncate, prompt_name, ..TextOptions::default() };
            let dimensions = dimensions.map(|count| count as usize);
            let rows = served.embed(&requester, texts, options, normalize, dimensions).await?;
            let response = EmbedResponse {
                values: rows.values,
                dimensions: rows.width as u32,
                tokens: rows.tokens,
                batch_size: rows.batch_size,
            };
            Ok((response, rows.charge))
        };
        answer_charged(embedded.await)
    }

    async fn rerank(&self, request: Request<RerankRequest>) -> Answer<RerankResponse> {
        let reranked = async {
            let requester = self.requester(user_of(&request)?);
            let RerankRequest { model, version, query, texts, truncate, raw_scores } = request.into_inner();
            let served = self.models.find_for_text(&model, version, TextModel::reranks)?;
            let options = TextOptions { truncate, ..TextOptions::default() };
            let rows = served.rerank(&requester, query.into(), texts, options, raw_scores).await?;
            let ranks =
                ranked(&rows.values).into_iter().map(|(index, score)| Rank { index: index as u32, score });
            Ok((RerankResponse { ranks: ranks.collect(), tokens: rows.tokens }, rows.charge))
        };
        answer_charged(reranked.await)
    }
}
