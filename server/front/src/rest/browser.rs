//! Keeps web pages from calling a server that takes no tokens.
//!
//! Any page that the owner opens can make their browser send requests to this machine, or into their network.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::middleware::Next;
use telegpu_graph::{Quoted, Reason};

use super::failure::Answer;

/// `is_only_local` says that the server listens on loopback without TLS, where no caller needs another name for it.
pub async fn refuse_web_pages(State(is_only_local): State<bool>, request: Request, next: Next) -> Answer {
    let headers = request.headers();
    // A browser sets these two, and no page can change them. An address that the owner types has the site "none".
    let is_from_a_page =
        headers.contains_key(ORIGIN) || headers.get("sec-fetch-site").is_some_and(|site| site != "none");
    if is_from_a_page {
        let problem = "a web page may not call a server that has no users; call it from a program, or start it with --users";
        return Err(Reason::PermissionDenied.error(problem).into());
    }
    // A page can point its own name at this machine, and its browser then takes the server for the page's own.
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if let Some(host) = host.filter(|host| is_only_local && !is_local(host.host())) {
        let problem = format!(
            "the request is for the host {}, as a web page's could be, and this server has no users; call it as localhost or by its address, or start it with --users",
            Quoted(host.host())
        );
        return Err(Reason::PermissionDenied.error(problem).into());
    }
    Ok(next.run(request).await)
}

fn is_local(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
