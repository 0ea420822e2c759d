//! The `telegpud` command. It reads the settings, and puts the front, the runtime and the doctor together.

mod cert;
mod cli;
mod compile;
mod config;
pub mod demo;
mod devices;
mod doctor;
mod health;
mod logging;
mod owner_token;
mod serve;
mod server;
mod service_manager;
mod user;

pub use cli::main;
