//! CSV, TSV and text matrices, as programs and spreadsheets save them.
//!
//! The first rows give the `delimiter` and the `frame`. The file is then read anew, and only its `values` are held.

mod cell;
mod csv_input;
mod delimiter;
mod frame;
mod reader;
mod rows;
mod values;

use std::fs::File;

use anyhow::Result;
use telegpu_graph::HostTensor;

pub use cell::float;

use crate::request::Request;
use reader::{Table, take_sample};

pub fn read(file: &File, request: &Request) -> Result<HostTensor> {
    let table = Table::open(file, request)?;
    let mut commented_names = 0;
    let mut is_at_top = true;
    let filled_rows = table.rows()?.filter(|row| {
        let Ok(row) = row else { return true };
        let is_filled = !table.is_comment(row) && !row.cells.is_empty();
        is_at_top &= !is_filled;
        if is_at_top && table.is_comment(row) {
            commented_names = row.cells.iter().filter(|&cell| cell != "#" && cell != "%").count();
        }
        is_filled
    });
    let sample = take_sample(filled_rows, |row| row.cells.as_slice().len() + row.line.text.len())?;
    let frame = table.frame(&sample, commented_names)?;
    drop(sample);
    table.values(&frame)
}
