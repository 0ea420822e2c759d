//! `telegpu embed` and `telegpu rerank`.

use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use serde_json::{Value, json};
use telegpu_client::models::Rank;
use telegpu_client::{Error, Reason};
use telegpu_files::{Output, UsageError};
use telegpu_graph::{Size, printable, say};

use crate::remote::Remote;

const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Args)]
struct Texts {
    /// The texts, each as one argument
    #[arg(value_name = "TEXT", required_unless_present = "file")]
    texts: Vec<String>,
    /// Take one text from each line of a file, or of stdin for -. A blank line is an empty text
    #[arg(long = "texts", value_name = "FILE", conflicts_with = "texts", value_hint = clap::ValueHint::FilePath)]
    file: Option<PathBuf>,
    /// Cut a text that is too long for the model, in place of failing
    #[arg(long)]
    truncate: bool,
}

#[derive(Args)]
pub struct Embed {
    /// Its name in `telegpu model list`
    model: String,
    #[command(flatten)]
    texts: Texts,
    /// Put the model's prompt of this name before each text, such as query
    #[arg(long, value_name = "NAME")]
    prompt: Option<String>,
    /// Scale each vector to a length of 1, even if the model's folder does not
    #[arg(long)]
    normalize: bool,
    /// Keep only this many leading elements of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<u32>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Rerank {
    /// Its name in `telegpu model list`
    model: String,
    /// What is looked for
    query: String,
    #[command(flatten)]
    texts: Texts,
    /// Give the model's logits, in place of scores between 0 and 1
    #[arg(long)]
    raw_scores: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Texts {
    fn read(&self) -> Result<Vec<String>> {
        let Some(path) = &self.file else { return Ok(self.texts.clone()) };
        let name = path.display();
        let source: Box<dyn Read> = match path.to_str() {
            Some("-") => Box::new(std::io::stdin()),
            _ => Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?),
        };
        let mut bytes = Vec::new();
        source
            .take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("cannot read {name}"))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            bail!("{name} is larger than {}; split it", Size(MAX_FILE_BYTES));
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed || text.contains('\0') {
            bail!("{name} is not text in UTF-8; save it as that");
        }
        if text.is_empty() {
            bail!(UsageError(format!("{name} is empty; write one text on each line")));
        }
        Ok(text.replace("\r\n", "\n").split_terminator(['\n', '\r']).map(str::to_owned).collect())
    }

    /// Adds to an error about one text what only the command knows.
    fn explain(&self, error: Error) -> anyhow::Error {
        let index = error
            .message()
            .strip_prefix("text ")
            .and_then(|rest| rest.split_once(':')?.0.parse::<u64>().ok());
        let place = self
            .file
            .as_ref()
            .zip(index)
            .map(|(file, index)| format!("{}, line {}: ", file.display(), index + 1));
        let is_too_long = index.is_some() && error.reason() == Reason::LimitExceeded && !self.truncate;
        anyhow!(
            "{}{error}{}",
            place.unwrap_or_default(),
            if is_too_long { ". The flag for that is --truncate" } else { "" }
        )
    }
}

pub async fn embed(remote: &Remote, arguments: Embed) -> Result<()> {
    let Embed { model, texts, prompt, normalize, dimensions, output } = arguments;
    let destination = output.prepare()?;
    destination.refuse_overwriting(texts.file.as_ref().and_then(|file| file.to_str()))?;
    let request = remote.connection()?.model(model).embed(texts.read()?);
    let request = request
        .truncate(texts.truncate.then_some(true))
        .normalize(normalize.then_some(true))
        .dimensions(dimensions);
    let embeddings = prompt
        .into_iter()
        .fold(request, |request, name| request.prompt(name))
        .await
        .map_err(|error| texts.explain(error))?;
    say(format_args!("embedded {} tokens as {}", embeddings.tokens, embeddings.vectors.spec()));
    destination.write(&[("embedding", &embeddings.vectors)])
}

pub async fn rerank(remote: &Remote, arguments: Rerank) -> Result<()> {
    let texts = arguments.texts.read()?;
    let request = remote.connection()?.model(arguments.model).rerank(arguments.query, &texts);
    let ranks = request
        .truncate(arguments.texts.truncate.then_some(true))
        .raw_scores(arguments.raw_scores)
        .await
        .map_err(|error| arguments.texts.explain(error))?;
    let text_of = |rank: &Rank| texts.get(rank.index as usize).map_or("", String::as_str);
    let mut out = std::io::stdout().lock();
    if arguments.json {
        let describe = |rank: &Rank| json!({"index": rank.index, "score": rank.score, "text": text_of(rank)});
        return Ok(writeln!(out, "{:#}", Value::from_iter(ranks.iter().map(describe)))?);
    }
    for rank in &ranks {
        writeln!(out, "{}\t{}\t{}", rank.index, rank.score, printable(text_of(rank)))?;
    }
    Ok(())
}
