//! Between blocking and async code. Elsewhere a thread can wait; in a browser only a future can.

pub(crate) use self::platform::{arrival, block_on};

#[cfg(not(target_family = "wasm"))]
mod platform {
    use rushlight_ir as ir;
    use rushlight_ir::backend::Download;

    use crate::Result;

    pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
        Ok(pollster::block_on(future))
    }

    /// The same download, once waiting for it takes no time.
    pub async fn arrival(download: Box<dyn Download>) -> ir::Result<Box<dyn Download>> {
        if download.is_ready() {
            return Ok(download);
        }
        // Drivers call nobody back, so a thread does the waiting in the executor's place.
        let (sender, receiver) = futures_channel::oneshot::channel();
        let waiter = std::thread::Builder::new().name("rushlight-read".into());
        let failed = |cause| ir::Error::Failed(format!("the thread for an async read {cause}"));
        waiter
            .spawn(move || drop(sender.send(download.wait())))
            .map_err(|error| failed(format!("did not start: {error}")))?;
        let ended = receiver.await.map_err(|_| failed("panicked".into()))??;
        Ok(Box::new(ended))
    }
}

#[cfg(target_family = "wasm")]
mod platform {
    use std::future::poll_fn;
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use rushlight_ir as ir;
    use rushlight_ir::backend::Download;

    use crate::{Error, ErrorKind, Result};

    pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
        match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => Ok(output),
            Poll::Pending => Err(Error::new(
                ErrorKind::Unsupported,
                "a browser cannot wait for its GPU: await Device::open_async or Device::list_async",
            )),
        }
    }

    /// The same download, once waiting for it takes no time.
    pub async fn arrival(download: Box<dyn Download>) -> ir::Result<Box<dyn Download>> {
        poll_fn(|context| {
            if download.is_ready() {
                return Poll::Ready(());
            }
            download.wake_when_ready(context.waker());
            Poll::Pending
        })
        .await;
        Ok(download)
    }
}
