//! `FILE:NAME`, which picks one tensor of a file that holds several.

use std::path::Path;

use anyhow::{Result, bail};
use telegpu_graph::{Quoted, quoted_list};

/// Paths and tensor names may both hold colons, so the longest prefix that is a file wins.
pub fn split_name(source: &str) -> (&str, Option<&str>) {
    let splits = source.rmatch_indices(':').map(|(at, _)| (&source[..at], Some(&source[at + 1..])));
    [(source, None)]
        .into_iter()
        .chain(splits)
        .find(|(path, _)| *path == "-" || Path::new(path).exists())
        .unwrap_or((source, None))
}

/// Gives the wanted name, or the only one. Otherwise the error lists the names, with the most similar first.
pub fn pick<'a>(mut names: Vec<&'a str>, wanted: Option<&'a str>) -> Result<&'a str> {
    names.sort();
    match (wanted, &names[..]) {
        (Some(name), _) if names.contains(&name) => Ok(name),
        (None, [only]) => Ok(only),
        (_, []) => bail!("it holds no tensor; save it again"),
        (None, _) => bail!(
            "it holds {} tensors, so name one, as FILE:NAME. They are {}",
            names.len(),
            quoted_list(names)
        ),
        (Some(name), _) => {
            let shared_prefix = |other: &str| {
                name.bytes().zip(other.bytes()).take_while(|(left, right)| left == right).count()
            };
            names.sort_by_key(|other| std::cmp::Reverse((other.contains(name), shared_prefix(other))));
            bail!("it has no tensor {}; it has {}", Quoted(name), quoted_list(names))
        }
    }
}
