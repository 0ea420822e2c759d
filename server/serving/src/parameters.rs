//! The parameters that Triton's extensions add to a request.

use std::collections::HashMap;
use std::time::Duration;

use telegpu_graph::{Result, refuse};
use telegpu_proto::inference::infer_parameter::ParameterChoice::{Int64Param, Uint64Param};
use telegpu_proto::inference::{InferParameter, ModelInferRequest};

pub struct Parameters {
    /// The lower it is, the sooner the request runs among its user's.
    pub priority: Option<u64>,
    pub timeout: Option<Duration>,
    /// For each output that is to be classified, its position in the request and the number of classes.
    pub class_counts: Vec<(usize, u64)>,
}

impl Parameters {
    pub fn of(request: &ModelInferRequest) -> Result<Self> {
        let mut class_counts = Vec::new();
        for (position, output) in request.outputs.iter().enumerate() {
            class_counts.extend(count(&output.parameters, "classification")?.map(|count| (position, count)));
        }
        Ok(Self {
            priority: count(&request.parameters, "priority")?,
            timeout: count(&request.parameters, "timeout")?.map(Duration::from_micros),
            class_counts,
        })
    }
}

/// A count of 0 is the same as none.
fn count(parameters: &HashMap<String, InferParameter>, name: &str) -> Result<Option<u64>> {
    let count = match parameters.get(name).and_then(|parameter| parameter.parameter_choice.as_ref()) {
        None => 0,
        Some(&Uint64Param(count)) => count,
        Some(&Int64Param(count @ 0..)) => count as u64,
        Some(_) => refuse!(InvalidRequest, "the parameter {name} must be a whole number, and not negative"),
    };
    Ok(Some(count).filter(|&count| count > 0))
}
