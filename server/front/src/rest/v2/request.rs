//! Turns the body of an inference request into the protocol's message.

use std::collections::HashMap;

use axum::http::HeaderValue;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use telegpu_graph::{Quoted, Reason, Result, Size, refuse};
use telegpu_proto::inference::infer_parameter::ParameterChoice::Uint64Param;
use telegpu_proto::inference::{
    InferInputTensor, InferParameter, InferRequestedOutputTensor, ModelInferRequest, tensor_spec,
};

use super::data;
use crate::rest::body::{decode, parse_json};
use crate::rest::failure::Failure;

#[derive(Deserialize)]
struct Request<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Vec<Input<'a>>,
    outputs: Option<Vec<Output>>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    datatype: String,
    shape: Vec<i64>,
    parameters: Option<Parameters>,
    /// It is read later, since its type may come after it.
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Output {
    name: String,
    parameters: Option<Box<Parameters>>,
}

/// Those of a request, of an input and of an output.
#[derive(Default, Deserialize)]
struct Parameters {
    priority: Option<u64>,
    timeout: Option<u64>,
    binary_data_output: Option<bool>,
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    classification: Option<u64>,
    shared_memory_region: Option<IgnoredAny>,
}

/// Which outputs go as bytes after the JSON.
pub struct Encodings {
    named: Vec<bool>,
    others: bool,
}

impl Encodings {
    pub fn is_binary(&self, output: usize) -> bool {
        self.named.get(output).copied().unwrap_or(self.others)
    }
}

impl Parameters {
    /// Returns those that gRPC has too.
    fn encode(&self) -> HashMap<String, InferParameter> {
        let all = [
            ("priority", self.priority),
            ("timeout", self.timeout),
            ("classification", self.classification),
            ("shared_memory_region", self.shared_memory_region.map(|_| 0)),
        ];
        let encoded = |count| InferParameter { parameter_choice: Some(Uint64Param(count)) };
        all.into_iter().filter_map(|(name, count)| Some((name.to_owned(), encoded(count?)))).collect()
    }
}

pub fn parse(
    mut body: Bytes,
    json_length: Option<HeaderValue>,
    max_bytes: u64,
) -> Result<(ModelInferRequest, Encodings), Failure> {
    let json_length = json_length.map_or(Some(body.len()), |length| length.to_str().ok()?.parse().ok());
    let json_length = json_length.filter(|length| (1..=body.len()).contains(length) || body.is_empty());
    let Some(json_length) = json_length else {
        let problem = format!(
            "Inference-Header-Content-Length must be from 1 to the body's {} bytes; correct it",
            body.len()
        );
        return Err(Reason::InvalidRequest.error(problem).into());
    };
    let mut binary = body.split_off(json_length.min(body.len()));
    let text = decode(&body)?;
    let Request { id, parameters, inputs, outputs } = parse_json(&text)?;
    let parameters = parameters.unwrap_or_default();
    let mut request = ModelInferRequest {
        id: id.unwrap_or_default(),
        parameters: parameters.encode(),
        ..Default::default()
    };
    let mut room = max_bytes;
    for input in inputs {
        let place = || format!("input {}", Quoted(&input.name));
        request
            .raw_input_contents
            .push(input.values(&mut binary, &mut room).map_err(|error| error.within(place()))?);
        let Input { name, datatype, shape, .. } = input;
        request.inputs.push(InferInputTensor { name, datatype, shape, ..Default::default() });
    }
    if !binary.is_empty() {
        let problem =
            format!("{} bytes follow the last binary input; correct each binary_data_size", binary.len());
        return Err(Reason::InvalidRequest.error(problem).into());
    }
    let mut encodings =
        Encodings { named: Vec::new(), others: parameters.binary_data_output.unwrap_or(false) };
    for Output { name, parameters } in outputs.unwrap_or_default() {
        let parameters = parameters.unwrap_or_default();
        encodings.named.push(parameters.binary_data.unwrap_or(encodings.others));
        request.outputs.push(InferRequestedOutputTensor { name, parameters: parameters.encode() });
    }
    Ok((request, encodings))
}

impl Input<'_> {
    /// Takes its bytes from the start of `binary`, or else reads its JSON. `room` is what the inputs may still take.
    fn values(&self, binary: &mut Bytes, room: &mut u64) -> Result<Bytes> {
        let spec = tensor_spec(&self.datatype, &self.shape)?;
        let Some(left) = room.checked_sub(spec.bytes()) else {
            refuse!(
                LimitExceeded,
                "it takes {}, for which the request has no room (--max-message); send less at once",
                Size(spec.bytes())
            );
        };
        *room = left;
        let parameters = self.parameters.as_ref();
        if parameters.is_some_and(|parameters| parameters.shared_memory_region.is_some()) {
            refuse!(Unsupported, "the parameter shared_memory_region is not supported; use plain tensors");
        }
        match (self.data, parameters.and_then(|parameters| parameters.binary_data_size)) {
            (Some(json), None) => data::read(json, &spec).map(Bytes::from),
            (None, Some(size)) if size <= binary.len() => Ok(binary.split_to(size)),
            (None, Some(size)) => refuse!(
                InvalidRequest,
                "its binary_data_size is {size}, and {} bytes are left after the JSON; correct it, or Inference-Header-Content-Length",
                binary.len()
            ),
            _ => refuse!(
                InvalidRequest,
                "it needs either data or the parameter binary_data_size; give one of them"
            ),
        }
    }
}
