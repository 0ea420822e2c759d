//! A bar for transfers that take long enough to wonder about. It is drawn only on a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use telegpu_client::Client;

const QUIET_AT_FIRST: Duration = Duration::from_millis(300);
const REFRESH: Duration = Duration::from_millis(100);
const TEMPLATE: &str = "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}";

pub async fn show<T>(gpu: &Client, work: impl Future<Output = T>) -> T {
    tokio::select! {
        outcome = work => outcome,
        never = draw(gpu) => never,
    }
}

async fn draw<T>(gpu: &Client) -> T {
    tokio::time::sleep(QUIET_AT_FIRST).await;
    let mut bar = None;
    let mut last_moved = 0;
    loop {
        let progress = gpu.progress();
        if progress.total_bytes > 0 {
            let bar = bar.get_or_insert_with(new_bar);
            // The total includes the result, which cannot move until it is computed.
            bar.set_message(if progress.moved_bytes == last_moved { "waiting     " } else { "transferring" });
            bar.set_length(progress.total_bytes);
            bar.set_position(progress.moved_bytes);
            last_moved = progress.moved_bytes;
        }
        tokio::time::sleep(REFRESH).await;
    }
}

fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}
