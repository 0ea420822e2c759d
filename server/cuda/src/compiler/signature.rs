//! A kernel's parameters, from its C++ type or its PTX.

use telegpu_graph::ops::{Parameter, ParameterKind};
use telegpu_graph::{DType, Quoted, Result, quoted_list, refuse};

/// Demangles a C++ symbol. A name that is not mangled stays as it is.
pub fn demangle(symbol: &str) -> String {
    let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    parsed.and_then(|symbol| symbol.demangle().ok()).unwrap_or_else(|| symbol.to_owned())
}

/// Reads the parameters from a name such as `void telegpu_probe<void (*)(float const*, int)>()`.
pub(super) fn of_probe(probe: &str) -> Result<Vec<Parameter>> {
    let Some((list, _)) = probe.split_once("(*)(").and_then(|(_, rest)| rest.rsplit_once(")>")) else {
        refuse!(InvalidKernel, "entry must name one __global__ function");
    };
    let mut depth = 0;
    let separates = |character| {
        depth += i32::from("<([".contains(character)) - i32::from(">)]".contains(character));
        character == ',' && depth == 0
    };
    let names = list.split(separates).map(str::trim).filter(|name| !name.is_empty());
    Ok(names.map(|name| Parameter { name: name.to_owned(), kind: cpp_kind(name) }).collect())
}

fn integer(bits: u32, is_signed: bool) -> ParameterKind {
    let least = if is_signed { -1 << (bits - 1) } else { 0 };
    ParameterKind::Integer { least, most: least + (1 << bits) - 1 }
}

fn cpp_kind(name: &str) -> ParameterKind {
    use DType::*;
    let plain = |name: &str| {
        Vec::from_iter(
            name.split_whitespace()
                .filter(|word| !["const", "volatile", "signed", "unsigned"].contains(word)),
        )
        .join(" ")
    };
    if let Some(target) = name.strip_suffix('*') {
        // With no headers, 16-bit and 8-bit floats are handled as integers of their size.
        let to = match plain(target).as_str() {
            "double" => vec![F64],
            "float" => vec![F32],
            "long" | "long long" => vec![I64, U64],
            "int" => vec![I32, U32],
            "short" => vec![F16, BF16, I16, U16],
            "char" => vec![I8, U8, Bool, F8E4M3, F8E5M2],
            "bool" => vec![Bool],
            _ => Vec::new(),
        };
        return ParameterKind::Pointer { to, is_const: target.ends_with(" const") };
    }
    let is_signed = !name.starts_with("unsigned");
    match plain(name).as_str() {
        "double" => ParameterKind::F64,
        "float" => ParameterKind::F32,
        "long" | "long long" => integer(64, is_signed),
        "int" => integer(32, is_signed),
        "short" => integer(16, is_signed),
        "char" => integer(8, is_signed),
        "bool" => integer(1, false),
        _ => ParameterKind::Other,
    }
}

/// Reads an entry's parameters from PTX. The parser is rough, since a misreading could only harm the caller's own
/// worker.
pub(super) fn of_ptx(ptx: &str, entry: &str) -> Result<Vec<Parameter>> {
    let code = without_comments(ptx);
    let entries = code.split(".entry").skip(1).map(|rest| {
        let head = rest.split('{').next().unwrap_or_default();
        let (name, list) = head.split_once('(').unwrap_or((head, ""));
        (name.split_whitespace().next().unwrap_or_default(), list.split(')').next().unwrap_or_default())
    });
    let Some((_, list)) = entries.clone().find(|&(name, _)| name == entry) else {
        refuse!(
            InvalidKernel,
            "the PTX has no entry {}; it has {}",
            Quoted(entry),
            quoted_list(entries.map(|(name, _)| name))
        );
    };
    Ok(list.split(',').filter(|declaration| !declaration.trim().is_empty()).map(ptx_parameter).collect())
}

fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some((before, after)) = text.split_once('/') {
        let end = [("/", "\n"), ("*", "*/")]
            .into_iter()
            .find_map(|(opens, closes)| Some((after.strip_prefix(opens)?, closes)));
        code.extend([before, " "]);
        text = end.map_or(after, |(comment, closes)| comment.split_once(closes).unwrap_or_default().1);
    }
    code + text
}

fn ptx_parameter(declaration: &str) -> Parameter {
    let is_type = |word: &&str| {
        word.len() <= 4 && word.starts_with('.') && word.ends_with(|last: char| last.is_ascii_digit())
    };
    let name = declaration.split_whitespace().find(is_type).unwrap_or("?");
    let kind = match (name, name.get(2..).and_then(|bits| bits.parse::<u32>().ok())) {
        _ if declaration.contains('[') => ParameterKind::Other,
        (".f32", _) => ParameterKind::F32,
        (".f64", _) => ParameterKind::F64,
        (_, Some(64)) => ParameterKind::Word,
        // Compilers declare signed and unsigned parameters alike.
        (_, Some(bits @ (8 | 16 | 32))) if name != ".f16" => {
            ParameterKind::Integer { least: -1 << (bits - 1), most: (1 << bits) - 1 }
        }
        _ => ParameterKind::Other,
    };
    Parameter {
        name: if kind == ParameterKind::Other { "an array or struct".to_owned() } else { name.to_owned() },
        kind,
    }
}

#[cfg(test)]
mod tests {
    use ParameterKind::*;

    use super::*;

    fn kinds(parameters: Result<Vec<Parameter>>) -> Vec<ParameterKind> {
        parameters.unwrap().into_iter().map(|parameter| parameter.kind).collect()
    }

    #[test]
    fn cpp_types_are_told_apart() {
        let probe = "void telegpu_probe<void (*)(float const*, Pair<int, int>*, unsigned int, Pair<int, int>, double)>()";
        let expected = [
            Pointer { to: vec![DType::F32], is_const: true },
            Pointer { to: vec![], is_const: false },
            Integer { least: 0, most: 4_294_967_295 },
            Other,
            F64,
        ];
        assert_eq!(kinds(of_probe(probe)), expected);
        assert_eq!(kinds(of_probe("void telegpu_probe<void (*)()>()")), []);
    }

    #[test]
    fn ptx_parameters_are_read_past_comments() {
        let ptx = "// .entry add(.param .f64 x)\n.entry addition { ret; }\n.visible .entry add(\n\
                   .param .u64 .ptr .align 4 a, /* b, */ .param .f32 s, .param .align 8 .b8 pair[16]) { ret; }";
        assert_eq!(kinds(of_ptx(ptx, "add")), [Word, F32, Other]);
        assert!(of_ptx(ptx, "sub").unwrap_err().message().ends_with(r#""addition", "add""#));
    }
}
