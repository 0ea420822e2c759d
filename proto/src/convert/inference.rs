//! Converts between the Open Inference Protocol's messages and checked types.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use telegpu_graph::{Bool, DType, Error, HostTensor, Quoted, Reason, Result, TensorSpec, printable, refuse};

use crate::command::RunReport;
use crate::inference::infer_parameter::ParameterChoice::{BoolParam, Int64Param, StringParam};
use crate::inference::{
    DataType, InferInputTensor, InferParameter, InferRequestedOutputTensor, InferTensorContents,
    ModelInferRequest, ModelInferResponse, TensorMetadata,
};
use crate::v1::ModelTrial;

/// Each element type, with its name and its number in the protocol. The protocol has no fp8 types, so their
/// two names are telegpu's own.
const TYPES: [(DType, &str, DataType); DType::ALL.len()] = [
    (DType::F32, "FP32", DataType::TypeFp32),
    (DType::I64, "INT64", DataType::TypeInt64),
    (DType::I32, "INT32", DataType::TypeInt32),
    (DType::F16, "FP16", DataType::TypeFp16),
    (DType::BF16, "BF16", DataType::TypeBf16),
    (DType::F64, "FP64", DataType::TypeFp64),
    (DType::I8, "INT8", DataType::TypeInt8),
    (DType::I16, "INT16", DataType::TypeInt16),
    (DType::U8, "UINT8", DataType::TypeUint8),
    (DType::U16, "UINT16", DataType::TypeUint16),
    (DType::U32, "UINT32", DataType::TypeUint32),
    (DType::U64, "UINT64", DataType::TypeUint64),
    (DType::Bool, "BOOL", DataType::TypeBool),
    (DType::F8E4M3, "FP8E4M3", DataType::TypeInvalid),
    (DType::F8E5M2, "FP8E5M2", DataType::TypeInvalid),
];

/// This parameter is refused, because ignoring it would send a caller other data than it expects.
const SHARED_MEMORY: &str = "shared_memory_region";

/// Returns a type's name in metadata, and its number in a configuration.
pub fn datatype(dtype: Option<DType>) -> (&'static str, DataType) {
    let found = TYPES.iter().find(|(known, ..)| Some(*known) == dtype);
    found.map_or(("INVALID", DataType::TypeInvalid), |&(_, name, number)| (name, number))
}

/// Writes a type in a configuration as a word, such as `TYPE_FP32`.
pub fn data_type_name<S: serde::Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(DataType::try_from(*number).unwrap_or_default().as_str_name())
}

impl ModelTrial {
    /// Formats a difference or a limit with about two digits, such as `0.083%`.
    pub fn percent(share: f64) -> String {
        let percent = 100.0 * share;
        let decimals = (1.0 - percent.log10().floor()).clamp(0.0, 6.0) as usize;
        let digits = format!("{percent:.decimals$}");
        let digits = if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
        format!("{digits}%")
    }
}

/// A request to run a served model.
#[derive(Clone, Debug, Default)]
pub struct InferenceCall {
    pub model: String,
    /// An empty version asks for the highest that is served.
    pub version: String,
    pub inputs: Vec<(String, HostTensor)>,
    /// An empty list asks for all outputs.
    pub outputs: Vec<String>,
}

/// What a served model answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inference {
    /// The outputs that were asked for, with their names.
    pub outputs: Vec<(String, HostTensor)>,
    /// The version that ran.
    pub version: String,
    /// The report covers the whole batch that the request ran in.
    pub run: RunReport,
    /// The rows of all requests in the batch, without padding. It is 1 for a model that is not batched.
    pub batch_size: u64,
    /// Whether the run found its plan in the cache.
    pub is_cache_hit: bool,
}

impl Inference {
    /// Makes the reply to a request that ran in a batch with this many rows.
    pub fn new(
        outputs: Vec<(String, HostTensor)>,
        version: String,
        run: RunReport,
        batch_size: u64,
        is_cache_hit: bool,
    ) -> Self {
        Self { outputs, version, run, batch_size, is_cache_hit }
    }

    /// Returns an output, or an error that lists those that came back.
    pub fn get(&self, name: &str) -> Result<&HostTensor> {
        match self.outputs.iter().find(|(known, _)| known == name) {
            Some((_, values)) => Ok(values),
            None => refuse!(
                InvalidRequest,
                "the reply has no output {}; it has {}",
                Quoted(name),
                telegpu_graph::quoted_list(self.outputs.iter().map(|(name, _)| name.as_str()))
            ),
        }
    }

    /// Converts it to the protocol's message.
    pub fn encode(self, model_name: String) -> ModelInferResponse {
        let parameters = [
            ("device", StringParam(self.run.device)),
            ("device_time_ns", Int64Param(self.run.device_time.as_nanos() as i64)),
            ("batch_size", Int64Param(self.batch_size as i64)),
            ("cache_hit", BoolParam(self.is_cache_hit)),
        ];
        let parameters = parameters
            .map(|(name, value)| (name.to_owned(), InferParameter { parameter_choice: Some(value) }))
            .into();
        let (outputs, raw_output_contents) = self.outputs.into_iter().map(describe).unzip();
        ModelInferResponse {
            model_name,
            model_version: self.version,
            id: String::new(),
            parameters,
            outputs,
            raw_output_contents,
        }
    }
}

impl TryFrom<ModelInferResponse> for Inference {
    type Error = Error;

    fn try_from(response: ModelInferResponse) -> Result<Self> {
        let parameter = |name: &str| response.parameters.get(name)?.parameter_choice.as_ref();
        let count = |name| if let Some(&Int64Param(count)) = parameter(name) { count as u64 } else { 0 };
        let device = if let Some(StringParam(device)) = parameter("device") { device } else { "" };
        if response.outputs.len() != response.raw_output_contents.len() {
            refuse!(InvalidTensor, "the reply's outputs are not raw; check that the server is telegpud");
        }
        let output = |(output, bytes): (TensorMetadata, Bytes)| {
            Ok((output.name, HostTensor::from_bytes(tensor_spec(&output.datatype, &output.shape)?, bytes)?))
        };
        Ok(Self {
            run: RunReport::new(printable(device), Duration::from_nanos(count("device_time_ns"))),
            batch_size: count("batch_size"),
            is_cache_hit: parameter("cache_hit") == Some(&BoolParam(true)),
            outputs: std::iter::zip(response.outputs, response.raw_output_contents)
                .map(output)
                .collect::<Result<_>>()?,
            version: response.model_version,
        })
    }
}

impl From<InferenceCall> for ModelInferRequest {
    fn from(call: InferenceCall) -> Self {
        let input = |(TensorMetadata { name, datatype, shape }, bytes)| {
            (InferInputTensor { name, datatype, shape, ..Default::default() }, bytes)
        };
        let (inputs, raw_input_contents) = call.inputs.into_iter().map(describe).map(input).unzip();
        let output = |name| InferRequestedOutputTensor { name, ..Default::default() };
        Self {
            model_name: call.model,
            model_version: call.version,
            id: String::new(),
            parameters: HashMap::new(),
            inputs,
            outputs: call.outputs.into_iter().map(output).collect(),
            raw_input_contents,
        }
    }
}

impl TryFrom<ModelInferRequest> for InferenceCall {
    type Error = Error;

    fn try_from(request: ModelInferRequest) -> Result<Self> {
        let inputs = request.inputs.len();
        let raw = request.raw_input_contents.len();
        if raw != 0 && raw != inputs {
            refuse!(
                InvalidRequest,
                "there are {inputs} inputs and {raw} raw_input_contents; give one for each input, or none"
            );
        }
        let mut raw = request.raw_input_contents.into_iter();
        let input = |mut input: InferInputTensor| match values(&mut input, raw.next()) {
            Ok(values) => Ok((input.name, values)),
            Err(error) => Err(error.within(format_args!("input {}", Quoted(&input.name)))),
        };
        let output =
            |output: InferRequestedOutputTensor| check_parameters(&output.parameters).map(|()| output.name);
        Ok(Self {
            model: request.model_name,
            version: request.model_version,
            inputs: request.inputs.into_iter().map(input).collect::<Result<_>>()?,
            outputs: request.outputs.into_iter().map(output).collect::<Result<_>>()?,
        })
    }
}

fn describe((name, values): (String, HostTensor)) -> (TensorMetadata, Bytes) {
    let shape = values.shape().iter().map(|&extent| extent as i64).collect();
    let datatype = datatype(Some(values.dtype())).0.to_owned();
    (TensorMetadata { name, datatype, shape }, values.bytes().clone())
}

/// Checks a tensor's type and shape, as the protocol writes them.
pub fn tensor_spec(datatype: &str, shape: &[i64]) -> Result<TensorSpec> {
    let Some(&(dtype, ..)) = TYPES.iter().find(|(_, name, _)| *name == datatype) else {
        let known = TYPES.map(|(_, name, _)| name).join(", ");
        refuse!(InvalidTensor, "the datatype {} is not supported; use one of {known}", Quoted(datatype));
    };
    if let Some(extent) = shape.iter().find(|&&extent| extent < 0) {
        refuse!(InvalidTensor, "the shape has the extent {extent}; give the tensor's real shape");
    }
    TensorSpec::new(dtype, Vec::from_iter(shape.iter().map(|&extent| extent as u64)))
}

fn check_parameters(parameters: &HashMap<String, InferParameter>) -> Result<()> {
    if parameters.contains_key(SHARED_MEMORY) {
        refuse!(Unsupported, "the parameter {SHARED_MEMORY} is not supported; use plain tensors");
    }
    Ok(())
}

fn values(input: &mut InferInputTensor, raw: Option<Bytes>) -> Result<HostTensor> {
    check_parameters(&input.parameters)?;
    let spec = tensor_spec(&input.datatype, &input.shape)?;
    let contents = input.contents.take().unwrap_or_default();
    let shape = spec.shape();
    match (raw, spec.dtype()) {
        (Some(_), _) if contents != InferTensorContents::default() => {
            refuse!(InvalidRequest, "it has both contents and raw_input_contents; give one of them")
        }
        (Some(bytes), _) => HostTensor::from_bytes(spec, bytes),
        (None, DType::F64) => HostTensor::new(shape, contents.fp64_contents),
        (None, DType::F32) => HostTensor::new(shape, contents.fp32_contents),
        (None, DType::I64) => HostTensor::new(shape, contents.int64_contents),
        (None, DType::U64) => HostTensor::new(shape, contents.uint64_contents),
        (None, dtype) if dtype.is_unsigned() => {
            HostTensor::new(shape, contents.uint_contents)?.convert(dtype)
        }
        (None, dtype) if dtype.is_integer() => HostTensor::new(shape, contents.int_contents)?.convert(dtype),
        (None, DType::Bool) => {
            HostTensor::new(shape, Vec::from_iter(contents.bool_contents.into_iter().map(Bool::from)))
        }
        (None, dtype) => Err(Reason::InvalidTensor
            .error(format!("{dtype} has no typed contents; send it in raw_input_contents"))),
    }
}
