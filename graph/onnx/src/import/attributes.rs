//! Takes attributes out of an ONNX node, so that the importer can refuse any that are left over.

use telegpu_graph::{Attribute, NodeDef, Result, refuse};

pub fn take_int(node: &mut NodeDef, name: &str, default: i64) -> Result<i64> {
    match node.attributes.remove(name) {
        None => Ok(default),
        Some(Attribute::Int(value)) => Ok(value),
        Some(_) => refuse!(InvalidGraph, "{name} must be a whole number"),
    }
}

pub fn take_number(node: &mut NodeDef, name: &str, default: f32) -> Result<f64> {
    match node.attributes.remove(name) {
        None => Ok(default.into()),
        Some(Attribute::Float(value)) => Ok(value),
        Some(_) => refuse!(InvalidGraph, "{name} must be a number"),
    }
}

pub fn take_text(node: &mut NodeDef, name: &str, default: &str) -> Result<String> {
    match node.attributes.remove(name) {
        None => Ok(default.to_owned()),
        Some(Attribute::Text(text)) => Ok(text),
        Some(_) => refuse!(InvalidGraph, "{name} must be a text"),
    }
}

pub fn take_optional_int(node: &mut NodeDef, name: &str) -> Result<Option<i64>> {
    node.attributes.contains_key(name).then(|| take_int(node, name, 0)).transpose()
}
