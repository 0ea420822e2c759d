//! What the routes for text take and give.

use serde_json::{Value, json};

use super::http::{numbers, post, send};
use super::hub::{self, assert_near, embedding, unit};
use super::{shop, text};
use crate::serving::Shop;
use crate::serving::onnx::embedder;
use crate::support::{Backend, http_get};

#[tokio::test]
async fn each_route_finds_the_only_model_that_suits_it() {
    let mut shop = shop(Backend::Cpu, "--http 127.0.0.1:0", "");
    let address = shop.server.address();
    let reply =
        post(address, "/v1/embeddings", json!({"input": ["a b", ""], "user": "x", "dimensions": 3})).await;
    assert!(reply.head.contains("x-batch-size: 2"), "{}", reply.head);
    let reply = reply.ok();
    assert_near(&numbers(&reply["data"][1]["embedding"]), &unit(&embedding("")[..3]), 1e-5);
    assert_eq!((&reply["model"], &reply["usage"]["prompt_tokens"]), (&json!("e"), &json!(6)));
    let raw = post(address, "/embed", json!({"inputs": "c", "normalize": false})).await.ok();
    assert_near(&numbers(&raw[0]), &embedding("c"), 1e-5);
    let ranks =
        post(address, "/rerank", json!({"query": "a", "texts": ["b", "c"], "raw_scores": true})).await.ok();
    assert_near(&[ranks[1]["score"].as_f64().unwrap()], &[hub::logit()], 1e-5);
    let classes = post(address, "/predict", json!({"inputs": ["a", "b"]})).await.ok();
    assert_near(&[classes[0]["score"].as_f64().unwrap()], &[1.0 / (1.0 + (-hub::logit()).exp())], 1e-5);

    assert_eq!(post(address, "/", json!({"inputs": ["a", "b"], "model": "r"})).await.ok(), classes);
    assert_eq!(
        post(address, "/", json!({"query": "a", "texts": ["b", "c"], "raw_scores": true})).await.ok(),
        ranks
    );
    assert_eq!(send(address, "GET /info?model=r", "", b"").await.ok()["max_input_length"], 40);

    post(address, "/tokenize", json!({"inputs": "a"})).await.refused(422, r#"name one of "e", "r""#);
    post(address, "/embed", json!({"inputs": "a", "model": "r"})).await.refused(424, "is for reranking");
    let metrics = http_get(&shop.server.daemon.announcement("monitoring on "), "/metrics");
    for line in [
        r#"telegpu_calls_total{method="/embed",code="Ok"} 1"#,
        r#"telegpu_calls_total{method="/embed",code="FailedPrecondition"} 1"#,
        r#"telegpu_model_tokens_total{model="e",version="1"} 9"#,
    ] {
        assert!(metrics.contains(line), "{line}");
    }
}

#[tokio::test]
async fn the_settings_allow_token_ids_and_truncation() {
    let shop = shop(Backend::Cpu, "", "[text]\ntoken_ids = true\ntruncate = true\nmax_length = 5");
    let embed = async |body| post(shop.server.address(), "/embed", body).await;
    for inputs in [json!(hub::ids("a b c")), json!([hub::ids("a b c")]), json!("a b c d a")] {
        assert_near(
            &numbers(&embed(json!({"inputs": inputs})).await.ok()[0]),
            &unit(&embedding("a b c")),
            1e-5,
        );
    }
    embed(json!({"inputs": "a b c d", "truncate": false}))
        .await
        .refused(413, "6 tokens, and the model takes at most 5");
    embed(json!({"inputs": [1, 8]})).await.refused(422, "the index 8 lies outside");
}

#[tokio::test]
async fn a_wrong_request_gets_its_routes_own_error_and_is_not_quoted() {
    let shop = shop(Backend::Cpu, "", "");
    let address = shop.server.address();
    let cases = [
        (json!({}), "missing field `input`"),
        (json!({"input": null}), "input: invalid type: null, expected a string or a list of strings"),
        (json!({"input": 7}), "input: invalid type: a number"),
        (json!({"input": ["a", {"text": "secret"}]}), "input[1]: invalid type: map, expected a string"),
        (json!({"input": ["a", 1]}), "numbers among other things"),
        (json!({"input": [["a"]]}), "send one list of strings"),
        (json!({"input": []}), "has no text"),
        (json!({"input": vec![""; 2049]}), "has 2049 texts, and the limit is 2048"),
        (json!({"input": [[1, 2]]}), "check_embedding_ctx_length=False"),
        (json!({"input": "a", "dimensions": 9}), "from 1 to 8"),
        (json!({"input": "a", "dimensions": "secret"}), "dimensions: invalid type: a string, expected"),
        (json!({"input": "a", "encoding_format": "hex"}), "expected `float` or `base64`"),
        (json!({"input": "a", "prompt_name": "query"}), r#"no prompt "query""#),
        (json!({"input": ["a", text(0, 39)]}), "text 1: it has 41 tokens, and the model takes at most 40"),
        (json!({"input": "a".repeat(5 << 20), "truncate": true}), "the limit for one text"),
        (json!(["a"]), "no JSON object"),
    ];
    for (body, words) in cases {
        let error = post(address, "/v1/embeddings", body).await.refused(400, words).json;
        assert!(
            error["error"]["type"] == "invalid_request_error" && !error.to_string().contains("secret"),
            "{error}"
        );
    }
    for (body, words) in [
        (&b"{\"inputs\": \"a"[..], "not valid JSON"),
        (b"{} {}", "missing"),
        (b"{\"inputs\": \"\xff\"}", "UTF-8"),
    ] {
        let status = if words == "missing" { 422 } else { 400 };
        assert_eq!(
            send(address, "POST /embed", "", body).await.refused(status, words).json["error_type"],
            "Validation"
        );
    }
    send(address, "POST /embed", "", "\u{feff}{\"inputs\": \"a\"}\r\n".as_bytes()).await.ok();
    post(address, "/rerank", json!({"query": "a", "texts": "b"})).await.refused(422, "not a list of strings");
    post(address, "/predict", json!({"inputs": ["a", "b", "c"]})).await.refused(422, "send a batch as");
    post(address, "/embed_sparse", json!({})).await.refused(404, "/openapi.json lists them");
    send(address, "POST /embed", "", br#"{"inputs": "a\ud83d"}"#)
        .await
        .refused(400, "half of a surrogate pair");
    assert!(send(address, "GET /embed", "", b"").await.refused(405, "GET").head.contains("allow: POST"));
}

#[tokio::test]
async fn tensors_in_json_are_checked_value_by_value() {
    let shop = Shop::start(Backend::Cpu, "", &[("m.onnx", &embedder(1.0))]);
    let address = shop.server.address();
    let tensor =
        |name, data: Value| json!({"name": name, "datatype": "INT64", "shape": [1, 2], "data": data});
    let request = |ids| json!({"inputs": [tensor("input_ids", ids), tensor("attention_mask", json!([1, 1]))], "outputs": [{"name": "sum"}]});
    let infer = async |body| post(address, "/v2/models/m/infer", body).await;
    let sums = crate::serving::Text(vec![vec![3, 4]]).sums(1.0);
    for ids in [json!([3, 4]), json!([[3, 4.0]])] {
        assert_eq!(numbers(&infer(request(ids)).await.ok()["outputs"][0]["data"]), sums);
    }
    for (ids, words) in [
        (json!([3]), "has 2 values, but 1 were given"),
        (json!([3, 4, 5]), "more values"),
        (json!([3, 4.5]), "i64 cannot hold"),
        (json!([3, "4"]), "invalid type: a string"),
        (json!([3, true]), "invalid type: boolean"),
        (json!(null), "either data or"),
    ] {
        infer(request(ids)).await.refused(400, words);
    }
    let vast = json!({"name": "x", "datatype": "FP32", "shape": [1_u64 << 40], "data": []});
    infer(json!({"inputs": [vast]})).await.refused(413, "--max-message");
    let binary = json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}]});
    infer(binary).await.refused(400, "0 bytes are left");
    let header = "Inference-Header-Content-Length: 3\r\n";
    send(address, "POST /v2/models/m/infer", header, b"{}")
        .await
        .refused(400, "from 1 to the body's 2 bytes");
    post(address, "/v2/models/m/versions/2/infer", request(json!([3, 4])))
        .await
        .refused(404, "is not served");
}
