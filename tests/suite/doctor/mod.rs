//! The doctor. Fake libraries act out each way in which a machine is set up wrong.

mod cudnn;
mod devices;
mod driver;
mod fake_library;
mod libraries;
mod link;
mod machine;
mod platforms;
mod real;
mod workarounds;
