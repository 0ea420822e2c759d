//! Handing regions to another process over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use crate::Region;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

pub fn send_regions<const N: usize>(socket: impl AsFd, regions: [&Region; N]) -> io::Result<()> {
    let files = regions.map(Region::as_fd);
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(&files)) {
        return Err(io::Error::other("too many regions for one message"));
    }
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive_regions<const N: usize>(socket: impl AsFd) -> io::Result<[Region; N]> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else {
        return Err(io::Error::other("the other process sent no shared regions"));
    };
    let regions: Vec<_> = files.map(Region::open).collect::<io::Result<_>>()?;
    regions.try_into().map_err(|_| io::Error::other("the other process sent the wrong number of regions"))
}
