//! The examples that `--help` shows.

use clap::Parser;
use telegpu_cli::{Cli, EXAMPLES};

#[test]
fn every_example_is_a_valid_call() {
    for example in EXAMPLES {
        let words = example.split(' ').take_while(|&word| word != ">");
        Cli::try_parse_from(["telegpu"].into_iter().chain(words))
            .unwrap_or_else(|error| panic!("{example}: {error}"));
    }
}
