//! The HTML report, as a real browser draws it.

use std::process::Command;

use serde_json::{Value, json};

use super::{bench, cpu_desk};
use crate::support::desk::{Desk, Ran};

/// What `inspect.html` finds in `report.html`, in a window of that width.
fn inspect(desk: &Desk, width: u32) -> Value {
    desk.write("inspect.html", include_str!("inspect.html").replace("WIDTH", &width.to_string()));
    let mut chromium = Command::new("chromium");
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .args(["--allow-file-access-from-files", "--dump-dom"])
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", desk.path("profile").display()))
        .arg(format!("file://{}", desk.path("inspect.html").display()));
    let page = Ran::from(chromium.output().expect("chromium is on PATH")).expect(0, "").stdout;
    let found = page.split_once("<xmp>").and_then(|(_, rest)| rest.split_once("</xmp>"));
    serde_json::from_str(found.unwrap_or_else(|| panic!("{page}")).0).unwrap()
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_draws_its_plots_from_nothing_but_itself() {
    let (_server, desk) = cpu_desk("");
    let name = "<img>&lt;\"'<script>.json";
    desk.write(name, include_str!("../../../examples/layer.json"));
    let sweep = format!("--sweep graph={name},{name} --duration 500ms");
    let short = "--sweep graph=<img>,&lt; --duration 200ms";
    for copy in ["<img>", "&lt;"] {
        std::fs::copy(desk.path(name), desk.path(copy)).unwrap();
    }
    for (flags, width, plots, shown) in
        [("--duration 2s", 1200, 3, name), (&sweep, 375, 9, name), (short, 800, 9, "<img>")]
    {
        let report = bench(&desk, &format!("launch {name} {flags} -o report.html"));
        let mut found = inspect(&desk, width);
        let text = found["text"].take().as_str().unwrap().to_owned();
        assert!(text.contains(&format!("launch {shown}, resident")), "{text}");
        assert!(
            text.contains(&format!("{} succeeded", report["requests"])) && !text.contains("NaN"),
            "{text}"
        );
        let wanted = json!({
            "text": null, "plots": plots, "drawnPlots": plots, "clippedLabels": [],
            "outsideThings": 0, "isStyled": true, "overflows": false,
        });
        assert_eq!(found, wanted);
    }
}
