//! The operators whose form in the opsets before 11 differs from today's.

use telegpu_graph::{Attribute, NodeDef, Result, refuse};

use super::steps::same;
use crate::import::attributes::take_number;
use crate::import::draft::{Draft, step};

pub fn clip(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    if draft.opset < 11 {
        for (name, usual) in [("min", f32::MIN), ("max", f32::MAX)] {
            let bound = take_number(node, name, usual)?;
            node.inputs.push(draft.scalar_like(bound, &node.inputs[0])?);
        }
    }
    Ok(same(node))
}

pub fn scatter(_: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    "ScatterElements".clone_into(&mut node.op);
    Ok(same(node))
}

/// The old forms pick the nearest element by rounding down where they enlarge, and up where they shrink.
pub fn resize(draft: &mut Draft, node: &mut NodeDef) -> Result<NodeDef> {
    if draft.opset >= 11 && node.op == "Resize" {
        // The standard and its runtimes read `align_corners` differently, but what PyTorch means by it is known.
        if let Some(Attribute::Text(mode)) = node.attributes.get_mut("coordinate_transformation_mode")
            && mode == "align_corners"
            && draft.is_from_pytorch
        {
            "pytorch_align_corners".clone_into(mode);
        }
        return Ok(same(node));
    }
    let scales =
        match (node.attributes.get("scales"), node.inputs.get(1).and_then(|scales| draft.values(scales))) {
            (Some(Attribute::Floats(scales)), _) => scales.clone(),
            (_, known) => known.map(|scales| scales.to_f64_vec()).unwrap_or_default(),
        };
    let shrinks = scales.iter().any(|&scale| scale < 1.0);
    let is_linear = matches!(node.attributes.get("mode"), Some(Attribute::Text(mode)) if mode != "nearest");
    let is_undecided = scales.is_empty() || (shrinks && scales.iter().any(|&scale| scale > 1.0));
    if node.op == "Resize" && !is_linear && is_undecided {
        refuse!(
            Unsupported,
            "in opset 10, only constant scales that all enlarge or all shrink are supported; export the model with opset 11"
        );
    }
    let inputs = [&node.inputs[0], ""].into_iter().chain(node.inputs.get(1).map(String::as_str));
    let resize = step("Resize", inputs).with_attributes(std::mem::take(&mut node.attributes));
    Ok(resize
        .with("coordinate_transformation_mode", "asymmetric")
        .with("nearest_mode", if shrinks { "ceil" } else { "floor" }))
}
