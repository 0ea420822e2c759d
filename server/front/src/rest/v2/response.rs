//! Writes the body of an inference reply.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};
use telegpu_graph::{HostTensor, Result};
use telegpu_proto::inference::infer_parameter::ParameterChoice;
use telegpu_proto::inference::{ModelInferResponse, TensorMetadata, tensor_spec};

use super::data::Data;
use super::request::Encodings;
use crate::rest::reply;

#[derive(Serialize)]
struct Response<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    id: &'a str,
    parameters: BTreeMap<&'a str, Value>,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    metadata: &'a TensorMetadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Data>,
}

/// Returns the body and, if binary tensors follow its JSON, the length of that.
pub fn encode(response: ModelInferResponse, encodings: &Encodings) -> Result<(Vec<u8>, Option<usize>)> {
    let mut outputs = Vec::new();
    let mut binary = Vec::new();
    for (position, (metadata, bytes)) in
        response.outputs.iter().zip(&response.raw_output_contents).enumerate()
    {
        let mut output = Output { metadata, parameters: None, data: None };
        if encodings.is_binary(position) {
            output.parameters = Some(json!({"binary_data_size": bytes.len()}));
            binary.push(bytes);
        } else if metadata.datatype == "BYTES" {
            output.data = Some(Data::Strings(bytes.clone()));
        } else {
            let spec = tensor_spec(&metadata.datatype, &metadata.shape)?;
            output.data = Some(Data::Numbers(HostTensor::from_bytes(spec, bytes.clone())?));
        }
        outputs.push(output);
    }
    let parameters = response.parameters.iter().filter_map(|(name, parameter)| {
        let value = match parameter.parameter_choice.as_ref()? {
            ParameterChoice::BoolParam(flag) => json!(flag),
            ParameterChoice::Int64Param(number) => json!(number),
            ParameterChoice::Uint64Param(number) => json!(number),
            ParameterChoice::DoubleParam(number) => json!(number),
            ParameterChoice::StringParam(text) => json!(text),
        };
        Some((name.as_str(), value))
    });
    let mut body = reply::encode(&Response {
        model_name: &response.model_name,
        model_version: &response.model_version,
        id: &response.id,
        parameters: parameters.collect(),
        outputs,
    })?;
    let json_length = (!binary.is_empty()).then_some(body.len());
    binary.into_iter().for_each(|bytes| body.extend_from_slice(bytes));
    Ok((body, json_length))
}
