//! The flags that settle what a file leaves open.

use bytesize::ByteSize;
use clap::{Args, ValueEnum};

#[derive(Args, Clone)]
#[command(next_help_heading = "Reading files")]
pub struct Hints {
    /// Whether a text matrix's first row is a header: yes or no, for FILE or for all [default: told from the content]
    #[arg(long, value_name = "[FILE=]yes|no", value_parser = hint::<Answer>)]
    pub(crate) header: Vec<Hint<Answer>>,
    /// Whether its first column is an index, likewise
    #[arg(long, value_name = "[FILE=]yes|no", value_parser = hint::<Answer>)]
    pub(crate) index: Vec<Hint<Answer>>,
    /// Whether its lines that start with # or % are comments, likewise
    #[arg(long, value_name = "[FILE=]yes|no", value_parser = hint::<Answer>)]
    pub(crate) comments: Vec<Hint<Answer>>,
    /// What parts its columns: comma, semicolon, tab, pipe, space, or none for one column
    #[arg(long, value_name = "[FILE=]NAME", value_parser = hint::<Delimiter>)]
    pub(crate) delimiter: Vec<Hint<Delimiter>>,
    /// Its decimal mark
    #[arg(long, value_name = "[FILE=]point|comma", value_parser = hint::<Decimal>)]
    pub(crate) decimal: Vec<Hint<Decimal>>,
    /// The most that a compressed file or a sparse matrix may grow to
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "4GiB")]
    pub(crate) max_unpacked: u64,
}

#[derive(Clone)]
pub(crate) struct Hint<T> {
    file: Option<String>,
    value: T,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Answer {
    Yes,
    No,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Delimiter {
    #[value(alias = ",")]
    Comma,
    #[value(alias = ";")]
    Semicolon,
    #[value(aliases = ["\t", "\\t"])]
    Tab,
    #[value(alias = "|")]
    Pipe,
    #[value(alias = " ")]
    Space,
    None,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Decimal {
    #[value(alias = ".")]
    Point,
    #[value(alias = ",")]
    Comma,
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    match text.parse() {
        Ok(ByteSize(bytes @ 1..)) => Ok(bytes),
        _ => Err("write a size above 0, such as 4096, 64KiB or 1GiB".to_owned()),
    }
}

fn hint<T: ValueEnum>(text: &str) -> Result<Hint<T>, String> {
    let (file, value) = text.rsplit_once('=').map_or((None, text), |(file, value)| (Some(file), value));
    if let Some(file) = file.filter(|&file| file != "-" && !std::path::Path::new(file).exists()) {
        return Err(format!("there is no file {file}; name it as the command does"));
    }
    let value = T::from_str(value, true).map_err(|_| {
        let names = T::value_variants()
            .iter()
            .filter_map(|value| Some(value.to_possible_value()?.get_name().to_owned()));
        format!("write one of {}, perhaps after FILE=", Vec::from_iter(names).join(", "))
    })?;
    Ok(Hint { file: file.map(str::to_owned), value })
}

/// Gives the hint for a file. One that names the file takes precedence over one for all files.
pub(crate) fn for_file<T: Copy>(hints: &[Hint<T>], path: &str) -> Option<T> {
    let real = |path: &str| std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let own = hints.iter().rfind(|hint| hint.file.as_deref().is_some_and(|file| real(file) == real(path)));
    own.or(hints.iter().rfind(|hint| hint.file.is_none())).map(|hint| hint.value)
}
